"""The public surface is the one in data/surface/. docs/compatibility.md says how to update that."""

import pytest
from harness import surface

PINNED = {path.stem: path.read_text().splitlines() for path in surface.SNAPSHOTS.glob("*.txt")}
UPDATE = "python tests/python/harness/surface.py"


@pytest.mark.parametrize("name", sorted({*PINNED, *surface.LISTS, *surface.module_names()}))
def test_surface_is_as_pinned(name):
    try:
        present = surface.lines_of(name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("pagewarp"):
            pytest.skip(f"needs {error.name}")
        present = []
    broken, added = surface.compare(PINNED.get(name, []), present)
    report = ["BREAKS: callers depend on these, which are gone or changed:", *broken] * bool(broken)
    report += [f"ADDITIONS: to promise these for good, run `{UPDATE}`:", *added] * bool(added)
    if report:
        pytest.fail("\n".join(report), pytrace=False)


@pytest.mark.parametrize(
    ("signature", "breaks"),
    [
        ("a, b=1, c=None, *, d=2", False),
        ("a, b=1, *, e=0, d=2, **rest", False),
        ("a, b=1, *, d=2, e", True),
        ("a, c=None, b=1, *, d=2", True),
        ("a, *, b=1, d=2", True),
        ("a, /, b=1, *, d=2", True),
        ("x, b=1, *, d=2", True),
        ("a, b=2, *, d=2", True),
        ("a, b=1", True),
    ],
)
def test_python_breaks_are_told_from_additions(signature, breaks):
    old, new = ["f: def(a, b=1, *, d=2)"], [f"f: def({signature})"]
    assert surface.compare(old, new) == (old * breaks, new)


HEADER = """namespace n {
enum class Kind : int { kA, kB };
struct Spec {
  int a = 0;  ///< A comment.
  Row<float> b{1, {}};
  bool given() const { return a > 0; }
};
class Plan {
 public:
  void run(const Spec& spec = {}, int stream = 0);
 private:
  int state_;
};
}"""


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("A comment", "Another", "same"),
        ("int state_", "long other_", "same"),
        ("a > 0", "a != 0", "same"),
        ("kB }", "kB, kC }", "addition"),
        ("{1, {}};", "{1, {}}; int c;", "addition"),
        ("public:", "public: void run(int);", "addition"),
        ("kA, kB", "kB, kA", "break"),
        ("kB", "kB = 4", "break"),
        ("int a = 0;", "int c; int a = 0;", "break"),
        ("int a", "long a", "break"),
        ("{1, {}}", "{2, {}}", "break"),
        ("stream = 0", "stream", "break"),
        ("run", "start", "break"),
        ("() const", "()", "break"),
        ("public:", "", "break"),
        ("namespace n", "namespace m", "break"),
    ],
)
def test_cxx_breaks_are_told_from_additions(before, after, verdict):
    old, new = (list(surface.declarations(t)) for t in (HEADER, HEADER.replace(before, after)))
    broken, added = surface.compare(old, new)
    assert ("break" if broken else "addition" if added else "same") == verdict
