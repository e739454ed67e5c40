"""OpenAI's Responses API."""

from ovms_py.api.responses.routes import router

__all__ = ["router"]
