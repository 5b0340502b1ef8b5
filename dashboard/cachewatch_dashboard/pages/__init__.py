"""One module per page, each with a `render_<name>_page(page_context)` function."""
