"""A style sheet in an owner's colour, made dark or light enough for its text to be read."""

Colour = tuple[float, ...]

BLACK, WHITE = (0.0, 0.0, 0.0), (255.0, 255.0, 255.0)
DARK_CARD = (26.0, 31.0, 30.0)  # as in page/controls.css
LEAST_CONTRAST = 4.6  # WCAG asks for 4.5.


def style_sheet(hex_digits: str) -> str:
    colour = tuple(map(float, bytes.fromhex(hex_digits)))
    light = _variables(colour, WHITE, ink=BLACK, on_accent=WHITE)
    dark = _variables(colour, DARK_CARD, ink=WHITE, on_accent=BLACK)
    return f":root {{{light}}}\n@media (prefers-color-scheme: dark) {{ :root {{{dark}}} }}\n"


def _variables(colour: Colour, card: Colour, ink: Colour, on_accent: Colour) -> str:
    """The accent's text lies on the page, on cards and on the tint, which differs from it least."""
    steps = (_mix(colour, ink, share / 50) for share in range(51))
    accent = next(
        each for each in steps if contrast(each, _mix(card, each, 0.12)) >= LEAST_CONTRAST
    )
    tint = _mix(card, accent, 0.12)
    named = {"accent": accent, "on-accent": on_accent, "tint": tint, "glow": tint, "mark": tint}
    return "".join(f"--{name}: #{bytes(map(round, each)).hex()};" for name, each in named.items())


def contrast(one: Colour, other: Colour) -> float:
    darker, lighter = sorted(map(_luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


def _luminance(colour: Colour) -> float:
    red, green, blue = (
        each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4
        for each in (channel / 255 for channel in colour)
    )
    return float(0.2126 * red + 0.7152 * green + 0.0722 * blue)


def _mix(colour: Colour, other: Colour, share: float) -> Colour:
    return tuple(a + (b - a) * share for a, b in zip(colour, other, strict=True))
