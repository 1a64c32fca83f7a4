"""The fused image path: what Pillow and torchvision would give, bit for bit, with less work. Only workers use it.

- `methods` wraps Pillow's methods. They return a `deferred` image, which has `operations` in place of pixels. When
  something needs the pixels, the kernels in ``c/`` make them, and decode only the part of the file that they need.
- `transforms` wraps torchvision's ``Compose``, and makes one `conversion` of the steps from pixels to floats.
- `small` makes whole batches of CIFAR, MNIST and the like.
- `proofs` compares each kernel with the installed Pillow before it is used, and `checks` a share of the real samples.
- `files` reads image files, and keeps their pixels in the image cache.

`switch` turns all this on, and `log` gathers what the report says of it. Only those two may be imported where the
user has not imported Pillow.
"""
