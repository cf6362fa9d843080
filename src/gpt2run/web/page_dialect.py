"""`/ui/generate`, which is `/generate` with the finished item laid out. Only the page calls it."""

from gpt2run.client.generation import Generation, Piece
from gpt2run.dialects.generate import Generate, Summary
from gpt2run.web.rendering import for_the_page


class ForThePage(Generate):
    def summary(self, generation: Generation, ends: list[Piece]) -> Summary:
        item = {"item": for_the_page(made)} if (made := ends[0].made) else {}
        return {**super().summary(generation, ends), **item}  # type: ignore[typeddict-item]
