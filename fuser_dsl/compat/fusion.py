"""The `Fusion` of nvFuser's first direct bindings."""

from fuser_dsl.language import fusion


class Fusion(fusion.Fusion):
    """`fuser_dsl.Fusion`, except that `print_math` also prints."""

    def print_math(self, from_outputs_only: bool = True) -> str:
        text = super().print_math(from_outputs_only)
        print(text.removesuffix("\n\n"))
        return text
