"""The command line, settings, the server and the demo."""
