"""Parameter shapes of the models that can be timed by name."""

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2(width: int = 768, layers: int = 12) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * layers, *norm]


MODELS: dict[str, list[Shape]] = {
    "tiny": [(256, 128), (256,), (64, 256), (64,), (10, 64), (10,)],
    "small-tensors": [(32, 32), (32,)] * 1000,
    "resnet50": resnet50(),
    "gpt2": gpt2(),
    "embedding": [(781_250, 128)],
    "gpt2-1b": gpt2(width=1536, layers=33),
}
