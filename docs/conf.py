"""Sphinx's settings for ``make docs``."""

from sphinx.ext.napoleon import GoogleDocstring

import unmat

project, release = "unmat", unmat.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3  # so that a link to a heading works both here and in the plain Markdown

autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "Module,tuple,int,str,QuantizationConfigMixin",
    "exclude-members": "extra_repr,get_extra_state,set_extra_state",
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give shapes, which say more.
autodoc_inherit_docstrings = False  # Those of PyTorch's modules would describe PyTorch.
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", "unmat"
html_show_copyright = html_copy_source = False

_WITH_PRIVATE_CONSTRUCTORS = ("Assignment", "ExactTransport", "LatticeMatrix", "PQIndex", "Transport")


def _format_sections(app, what, name, thing, options, lines):
    """Napoleon's own hook would take whatever precedes a colon in a property's docstring for its type."""
    if what in ("class", "function", "method"):
        lines[:] = GoogleDocstring(lines).lines()


def _hide_constructor(app, what, name, thing, options, signature, returned):
    return ("", None) if name.rpartition(".")[2] in _WITH_PRIVATE_CONSTRUCTORS else None


def setup(app):
    app.connect("autodoc-process-docstring", _format_sections)
    app.connect("autodoc-process-signature", _hide_constructor)
