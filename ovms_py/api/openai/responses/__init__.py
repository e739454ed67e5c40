"""OpenAI's Responses API."""

from ovms_py.api.openai.responses.routes import router

__all__ = ["router"]
