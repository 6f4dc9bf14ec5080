"""The default limits of a queue. A worker's settings change them."""

# Room for a phone's photo of 48 megapixels. Redis serves no one else while it stores a command.
MAX_COMMAND_BYTES = 16 * 2**20
MAX_DEPTH = 100
MAX_WAITING = 100_000

# No setting goes past this: the validators and serializers recurse.
DEPTH_CEILING = 200

# An empty list takes one byte to send and 56 to hold. No real command has nearly this many.
MAX_CONTAINERS = 250_000
# Keys, their values and the items of lists. Each takes time to check. 2^18 token ids must fit.
MAX_VALUES = 300_000
# The engine copies a job's biases for every row of every step.
MAX_LOGIT_BIASES = 32_768
# A worker holds about 2 MB for each image of a job, once it has been resized.
MAX_IMAGES = 32
# A small file can hold any number of pixels, and each takes 4 bytes or more to decode.
MAX_IMAGE_PIXELS, MAX_CHAT_PIXELS = 2**26, 2**28
# Resizing takes memory for each row and column, so a thin strip can cost more than its pixels.
MAX_IMAGE_SIDE = 2**16 - 1
