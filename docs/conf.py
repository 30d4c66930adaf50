"""Sphinx's settings for ``make docs``."""

import unmat

project, release = "unmat", unmat.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3  # so that links to headings work here as they do on a forge

autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,tuple,int,str,QuantizationConfigMixin",
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False  # Those of PyTorch's modules would describe PyTorch.
add_module_names = False
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", "unmat"
html_show_copyright = html_copy_source = False
