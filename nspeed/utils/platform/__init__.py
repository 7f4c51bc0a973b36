"""Every call that differs between Linux, macOS and Windows. A test keeps such calls out of the rest of the package.

It needs only the standard library, so that an app can run a model with few dependencies. `windows.py` and `macos.py`
bind what the standard library lacks there, and each other module has one subject, for all systems.
"""
