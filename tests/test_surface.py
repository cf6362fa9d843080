"""What users may program against. surface.txt lists it, so that no change to it is an accident."""

import re
import sys
from pathlib import Path

import gpt2run
from gpt2run.cli import COMMANDS, main
from gpt2run.client.errors import STATUSES
from gpt2run.settings import Settings, variable
from gpt2run.text.template import KEYS, Page, Rule
from gpt2run.web.routes.openapi import document
from tests.support.reference import run_python

LISTED = Path(__file__).with_name("fixtures") / "surface.txt"


def fields_in(part, prefix=""):
    """The dotted names of the fields in a part of the OpenAPI document."""
    if isinstance(part, dict) and "$ref" in part:
        schema = document()["components"]["schemas"][part["$ref"].rpartition("/")[2]]
        for name, field in schema["properties"].items():
            yield prefix + name
            yield from fields_in(field, f"{prefix}{name}.")
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from fields_in(each, prefix)


def surface(server):
    lines = {f"python {name}" for name in gpt2run.__all__ if hasattr(gpt2run, name)}
    for rule in gpt2run.create_app().url_map.iter_rules():
        if not (
            rule.arguments or rule.rule.startswith("/ui/")
        ):  # the page's own files are no promise
            lines |= {f"route {method} {rule}" for method in rule.methods - {"HEAD", "OPTIONS"}}
    for path, methods in document()["paths"].items():
        if "post" in methods and path != "/":
            post = methods["post"]
            lines |= {f"request {path} {field}" for field in fields_in(post["requestBody"])}
            lines |= {f"reply {path} {field}" for field in fields_in(post["responses"])}
    for name in COMMANDS:
        command = main.get_command(None, name)
        lines |= {
            f"command {name} {flag}" for p in command.params for flag in p.opts + p.secondary_opts
        }
    lines |= {f"variable {variable(name)}" for name in Settings.model_fields}
    lines |= {f"error {code} {status}" for code, status in STATUSES.items()}
    lines |= {f"template {key}" for key in KEYS}
    lines |= {f"template page {key}" for key in Page.__struct_fields__}
    lines |= {f"template field {key}" for key in Rule.__struct_fields__}
    lines |= {f"ready {key}" for key in server.get("/ready").json()}
    metrics = re.findall(r"^# TYPE (\w+ \w+)", server.get("/metrics").text, re.M)
    return lines | {f"metric {metric}" for metric in metrics}


def test_the_surface_is_what_is_listed(tiny_server):
    listed, offered = set(LISTED.read_text().splitlines()), surface(tiny_server)
    assert listed - offered == set(), "remove these from surface.txt, and give an upgrade step"
    assert offered - listed == set(), "add these to surface.txt if they are meant to be public"


def test_serve_imports_no_other_command():
    script = """
import sys
from gpt2run.cli import COMMANDS, main
main(["serve", "--help"], standalone_mode=False)
print([name for name in COMMANDS if f"gpt2run.cli.{name}" in sys.modules])
"""
    assert run_python(sys.executable, script).splitlines()[-1] == "['serve']"


def test_help_imports_nothing_heavy():
    script = """
import sys
from gpt2run.cli import COMMANDS, main
for name in COMMANDS:
    main([name, "--help"], standalone_mode=False)
print(sorted({"tensorflow", "numpy", "flask", "huggingface_hub"} & set(sys.modules)))
"""
    assert run_python(sys.executable, script).splitlines()[-1] == "[]"
