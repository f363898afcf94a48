"""Controls and measures what one rank holds on its device."""
