"""The translation of each topic. Each module has a `translate` function that reads a Script and fills a Draft."""
