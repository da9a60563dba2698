"""Lists what pagewarp promises, one line for each thing. Run it to rewrite the snapshots."""

import argparse
import ast
import enum
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pagewarp
from pagewarp import _cli
from pagewarp.bench import _flags

ROOT = Path(__file__).parents[3]
SNAPSHOTS = ROOT / "tests" / "python" / "data" / "surface"
_Parameter = inspect.Parameter


def module_names(package=pagewarp):
    """Every module whose path has no part that starts with an underscore."""
    yield package.__name__
    for found in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if "._" not in found.name and found.name != "pagewarp.libpagewarp_ffi":
            inner = importlib.import_module(found.name) if found.ispkg else None
            yield from module_names(inner) if inner else [found.name]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("pagewarp")


def python_lines(name):
    module = importlib.import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == name]
    yield f"{name}: module"
    for key in sorted(getattr(module, "__all__", [key for key in own if key[0] != "_"])):
        value, path = getattr(module, key), f"{name}.{key}"
        if inspect.isclass(value):
            yield from _class_lines(path, value)
        elif callable(value) and _is_ours(value):
            yield f"{path}: def{_signature(value)}"
        elif not inspect.ismodule(value):
            yield f"{path}: {'str' if key == '__version__' else _literal(value)}"


def _is_public(kind):
    """A class of a private module is public only if the package exports it."""
    exported = getattr(pagewarp, kind.__name__, None) is kind
    return exported or "._" not in f"{kind.__module__}.{kind.__name__}"


def _class_lines(path, kind):
    bases = [base.__name__ for base in kind.__bases__ if _is_public(base)]
    yield f"{path}: class({', '.join(name for name in bases if name not in ('object', 'Generic'))})"
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{key}: {each.value!r}" for key, each in kind.__members__.items())
    ours = [base for base in reversed(kind.__mro__) if _is_ours(base)]
    members = {key: None for base in ours for key in vars(base).get("__annotations__", ())}
    members |= dict.fromkeys(getattr(kind, "_fields", ()))
    members |= {key: value for base in ours for key, value in vars(base).items()}
    if not issubclass(kind, enum.Enum) and (
        maker := members.get("__init__", members.get("__new__"))
    ):
        yield f"{path}.__init__: def{_signature(getattr(maker, '__func__', maker), skip=1)}"
    for key, value in sorted(members.items()):
        if isinstance(value, kind) or (key[0] == "_" and key not in ("__call__", "__enter__")):
            continue
        if isinstance(value, staticmethod | classmethod):
            yield f"{path}.{key}: static def{_signature(getattr(kind, key))}"
        elif inspect.isfunction(value):
            yield f"{path}.{key}: def{_signature(value, skip=1)}"
        else:
            yield f"{path}.{key}: {'settable ' * bool(getattr(value, 'fset', None))}attribute"


class _Text(str):
    __repr__ = str.__str__


def _literal(value):
    """Valid Python, and the same in every process."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return re.sub(r"<(?:\w+ )?([\w.]*)[^>]*>", "...", repr(value))


def _typed_keywords(function):
    """The TypedDict of its `**`, which may be named only by an overload."""
    module = inspect.getmodule(inspect.unwrap(function))
    *owner, name = function.__qualname__.split(".")
    source = inspect.getsource(getattr(module, owner[0], module) if owner else module)
    found = re.search(rf"def {name}\([^)]*\*\*\w+: Unpack\[(.+?)\]", source)
    return found and eval(found[1], vars(module))


def _signature(function, skip=0):
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if each.kind is each.VAR_KEYWORD and (keywords := _typed_keywords(function)):
            named = {parameter.name for parameter in parameters}
            for name in (name for name in keywords.__annotations__ if name not in named):
                default = _Parameter.empty if name in keywords.__required_keys__ else _Text("...")
                parameters.append(_Parameter(name, _Parameter.KEYWORD_ONLY, default=default))
        else:
            default = each.empty if each.default is each.empty else _Text(_literal(each.default))
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def command_lines(parser=None):
    parser = parser or _cli._make_parser()
    yield f"{parser.prog}: command"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_lines(command)
            continue
        traits = [type(action).__name__.strip("_").removesuffix("Action").lower()]
        traits += ["required"] * (action.required and action.nargs not in ("?", "*"))
        traits += [f"nargs={action.nargs}"] * bool(action.nargs)
        # FlashInfer's flags get their defaults after parsing.
        late = _flags._FLAGS.get(action.dest, [None])[0]
        default = late if action.default == argparse.SUPPRESS else action.default
        traits += [f"default={default!r}"] * (default is not None)
        for name in action.option_strings or [action.dest]:
            yield f"{parser.prog} {name}: {' '.join(traits)}"
            yield from (f"{parser.prog} {name} {choice}: choice" for choice in action.choices or ())


def environment_lines():
    sources = (path for top in ("src", "bindings", "python") for path in (ROOT / top).rglob("*"))
    text = "".join(path.read_text() for path in sources if path.suffix in (".cc", ".h", ".py"))
    return [f"{name}: variable" for name in sorted(set(re.findall(r'"(PAGEWARP_\w+)"', text)))]


def cxx_lines():
    for header in sorted((ROOT / "include" / "pagewarp").glob("*.h")):
        yield f"{header.name}: header"
        yield from (f"{header.name} {line}" for line in declarations(header.read_text()))


def declarations(source):
    """Fields and enumerators are numbered, since initialisers and casts depend on their order."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/|(?m:^#.*)", "", source)
    return _scope_lines("", " ".join(code.split()))


def _statements(code):
    """Each declaration, without the body of a function."""
    depth, start = 0, 0
    for at, character in enumerate(code):
        depth += (character in "({") - (character in ")}")
        has_body = character == "}" and re.match(r" ?(namespace|[^={]*\()", code[start:at])
        if depth == 0 and (character == ";" or has_body):
            text, start = code[start : at + 1].strip("; "), at + 1
            yield text if text.startswith("namespace") or not has_body else text.split(" { ")[0]


def _scope_lines(scope, code):
    fields = 0
    for text in filter(None, _statements(code)):
        if inner := re.fullmatch(r"namespace (\S+) \{(.*)\}", text):
            yield from _scope_lines(f"{scope}{inner[1]}::", inner[2])
        elif inner := re.fullmatch(
            r"((?:template <.*?> )?(enum|struct|class)\b.*?) \{(.*)\}", text
        ):
            head, keyword, body = inner.groups()
            name = scope + head.split(" : ")[0].split()[-1]
            yield f"{name}: {head}"
            if keyword == "enum":
                items = filter(None, map(str.strip, body.split(",")))
                yield from (f"{name}::{i.split()[0]}: #{n} {i}" for n, i in enumerate(items))
            else:
                hidden = "private:" * (keyword == "class") + body
                public = re.sub(r"(private|protected):.*?(public:|$)|public:", "", hidden)
                yield from _scope_lines(name + "::", public)
        elif function := re.match(r"[^={(]*?(operator\S+?|~?\w+)\(", text):
            yield f"{scope}{function[1]}: {text}"
        else:
            name = re.split(r" = |\{", text)[0].split()[-1]
            is_field = not re.match(r"(using|static|inline|constexpr)\b", text)
            yield f"{scope}{name}: {f'#{fields} ' * is_field}{text}"
            fields += is_field


def _parameters(line):
    """The positional ones, and then the others, with their defaults."""
    arguments = ast.parse(f"def f({line.partition('def(')[2]}: pass").body[0].args
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults
    found = {
        (place, each.arg, each in arguments.posonlyargs): default and ast.unparse(default)
        for place, (each, default) in enumerate(zip(ordered, defaults, strict=True))
    }
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[each.arg] = default and ast.unparse(default)
    return found | {
        star: "" for star, has in (("*", arguments.vararg), ("**", arguments.kwarg)) if has
    }


def _extends(new, old):
    """Whether a Python function has only gained optional parameters."""
    if "def(" not in old or new.partition("def(")[0] != old.partition("def(")[0]:
        return False
    now, before = _parameters(new), _parameters(old)
    return before.items() <= now.items() and all(now[k] is not None for k in now.keys() - before)


def compare(pinned, present):
    """The pinned lines that no longer hold, and the present ones that are not pinned."""
    added = [line for line in present if line not in pinned]
    gone = [line for line in pinned if line not in present]
    return [old for old in gone if not any(_extends(new, old) for new in added)], added


LISTS = {"cxx": cxx_lines, "command": command_lines, "environment": environment_lines}


def lines_of(name):
    return list(LISTS[name]() if name in LISTS else python_lines(name))


def main():
    lists = {name: lines_of(name) for name in (*LISTS, *module_names())}
    SNAPSHOTS.mkdir(exist_ok=True)
    for path in SNAPSHOTS.glob("*.txt"):
        for line in compare(path.read_text().splitlines(), lists.get(path.stem, []))[0]:
            print(f"BREAKS {line}", file=sys.stderr)
        path.unlink()
    for name, lines in lists.items():
        (SNAPSHOTS / f"{name}.txt").write_text("".join(line + "\n" for line in lines))


if __name__ == "__main__":
    main()
