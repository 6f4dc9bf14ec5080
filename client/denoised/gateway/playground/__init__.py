"""A page on which to watch a model denoise."""

from denoised.gateway.playground.routes import router

__all__ = ["router"]
