"""The one process that holds the models. It answers workers on a Unix socket."""
