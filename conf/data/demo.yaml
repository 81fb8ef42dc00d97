# The language reference and the docstrings that come with Python.
defaults: [text, _self_]
_target_: pgolf.data.sources.PythonDocs
