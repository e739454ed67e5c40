"""From the images of a request, as its client gave them, to pixels."""

from ovms_py.images.loading import load_images
from ovms_py.images.picture import Picture

__all__ = ["Picture", "load_images"]
