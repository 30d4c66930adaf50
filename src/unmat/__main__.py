"""``python -m unmat``."""

from .cli import main

raise SystemExit(main())
