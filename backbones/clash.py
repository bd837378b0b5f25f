"""Imported first, to name the cause when `clip` is someone else's module, such as OpenAI's."""

import clip

if not hasattr(clip, "Prefix"):
    raise ImportError(
        f"another module named clip was imported first, from {getattr(clip, '__file__', None)}: "
        "import train before it, or in a process of its own"
    )
