"""The installed wheel."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import libkvpress as kv
import pytest
from samples import ROOT, program

PACKAGE = Path(kv.__file__).parent


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_it_is_installed_outside_the_checkout_with_its_program():
    assert not PACKAGE.is_relative_to(ROOT)
    assert program("--version").split() == ["kvpress", kv.__version__]
    assert "--cache-dir" in program("serve", "--help")


def test_it_loads_its_own_libraries_and_one_libtorch():
    loaded = set(re.findall(r"/\S+\.so\S*", Path("/proc/self/maps").read_text()))
    for library in ("libtorch_cpu", "libc10.", "libstdc++", "libkvpress.so", "libkvpress_runtime", "libkvpress_lab"):
        assert len([path for path in loaded if library in path]) == 1
    for library in ("icuuc", "pcre2", "hwy", "utf8proc"):
        assert any(path.startswith(f"{PACKAGE}/lib/kvpress-lib{library}") for path in loaded)


@pytest.mark.parametrize("library", sorted(PACKAGE.glob("lib/kvpress-*")), ids=lambda path: path.name)
def test_a_library_that_it_carries_needs_only_the_systems_runtime(library):
    """Under pip's torch that is the one in the process, although conda's torch brings a newer one."""
    report = subprocess.run(["ldd", "-r", library], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    assert "libc.so" in report.stdout or "statically linked" in report.stdout
    assert not re.search("not found|undefined symbol", report.stdout + report.stderr)


def test_another_torch_is_refused_at_import():
    done = run_python("-c", "import torch; torch.__version__ = '2.99.1+cpu'; import libkvpress")
    assert re.search(r"ImportError: this libkvpress was built against torch 2\.\S+, but torch 2.99.1", done.stderr)


def test_it_works_without_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None; import libkvpress as kv; print(kv.KnormPress().spec); kv.Cache"
    )
    done = run_python("-c", script)
    assert done.stdout == "knorm\n" and "libkvpress.Cache needs transformers 5.2" in done.stderr


def test_a_with_block_says_that_it_needs_transformers():
    done = run_python(
        "-c", "import sys; sys.modules['transformers'] = None; import libkvpress as kv; kv.KnormPress()(1)"
    )
    assert "ImportError: libkvpress.Cache needs transformers 5.2" in done.stderr


def test_all_that_is_public_has_a_docstring():
    for name in kv.__all__:
        public = getattr(kv, name)
        assert public.__doc__, name
        owners = [base for base in getattr(public, "__mro__", []) if base.__module__.startswith("libkvpress")]
        for member, value in (item for owner in [public, *owners] for item in vars(owner).items()):
            assert member.startswith("_") or not callable(value) or value.__doc__, f"{name}.{member}"


def test_the_stub_of_the_extension_names_all_that_it_has():
    stub = (PACKAGE / "_core.pyi").read_text() + (PACKAGE / "_options.py").read_text()
    names = {
        name
        for owner in [kv._core, *vars(kv._core).values()]
        if isinstance(owner, type | ModuleType)
        for name in vars(owner)
    }
    assert {name for name in names if not name.startswith("_")} <= set(re.findall(r"\w+", stub))


def test_a_type_checker_sees_the_classes(tmp_path):
    pytest.importorskip("mypy")
    script = """
        import libkvpress as kv
        pipe = kv.Pipeline.load("model")
        text: str = pipe.answer(pipe.compress("a", kv.AdaKVPress(kv.SnapKVPress(0.5), budget=3)), "b", top_k=2).text
        kv.SnapKVPress(window=3)
        pipe.compress("a", seed="b")
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,transformers.*]\nfollow_imports = skip\n")
    done = run_python("-m", "mypy", "script.py", cwd=tmp_path)
    assert re.findall(r"script.py:(\d+): error", done.stdout) == ["5", "6"], done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_docs_python_runs_on_real_weights(page, real_pipeline, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    done = run_python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Biscuit" in done.stdout
