"""Other tools' dumps. Each package has one tool's reader, and its rules for comparing.

A package here is a reader, as `dbgext.runs.formats` describes.
"""
