"""Which files the index holds, and that it follows the disk."""

import os
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from configs.errors import InvalidValueError
from llms.editor.repository import Repository, folder, ignoring, index, screening
from tests.support import extras
from tests.support.projects import SHAPES, write_files
from tests.support.waiting import wait_until

TREE = [f"{place}{name}" for place in ("", "a/", "b/", "a/b/", "a/b/a/") for name in ("x.py", "y.c", "a b.py")]
PATTERNS = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "!", "/", "!/", "**/", "# "]),
    st.sampled_from(
        ["a", "b", "*", "**", "*.py", "x.py", "a/b", "a/*", "a/**", "a/**/x.py", "[xy].*", "?.c", "a b.py", "["]
    ),
    st.sampled_from(["", "", "/", " "]),
)


def held(repository):
    return {file.path: file.text for file in repository.index.files}


@pytest.fixture(scope="module")
def work_tree(tmp_path_factory):
    root = write_files(tmp_path_factory.mktemp("tree"), dict.fromkeys(TREE, "x = 1\n"))
    extras.run(extras.program("git"), "init", "--quiet", root)
    return root


@pytest.mark.full
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rules=st.tuples(*[st.lists(PATTERNS, max_size=4)] * 3),
    ending=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_it_ignores_what_git_ignores(read, work_tree, rules, ending, mark):
    files = (".gitignore", "a/.gitignore", ".git/info/exclude")
    write_files(work_tree, {name: mark + ending.join(lines) for name, lines in zip(files, rules, strict=True)})
    listing = extras.run("git", "-c", "core.excludesFile=", "ls-files", "-zo", "--exclude-standard", cwd=work_tree)
    repository = read(work_tree)
    repository.close()
    assert set(held(repository)) == set(listing.split("\0")) & set(TREE)


def test_gits_other_lists_count_too_and_no_program_of_its_config_runs(read, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    main, linked = tmp_path / "main", tmp_path / "linked"
    extras.run("git", "init", "--quiet", main)
    extras.run("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-ma", cwd=main)
    extras.run("git", "worktree", "add", "--quiet", linked, cwd=main)
    extras.run("git", "init", "--quiet", linked / "inner")
    extras.run("git", "config", "core.fsmonitor", f"touch {tmp_path}/ran", cwd=main)
    rules = {"config/git/ignore": "scratch_*.py\n", "main/.git/info/exclude": "own.py\n"}
    write_files(tmp_path, rules | {"linked/inner/.git/info/exclude": "b.py\n", "plain/.gitignore": "own.py\n"})
    names = ("a.py", ":(odd)*.py", "scratch_1.py", "own.py", "inner/b.py", "inner/c.py")
    repository = read(write_files(linked, dict.fromkeys(names, SHAPES)))
    assert set(held(repository)) == {"a.py", ":(odd)*.py", "inner/c.py"}
    assert set(held(read(write_files(tmp_path / "plain", dict.fromkeys(names[:4], SHAPES))))) == set(names[:2])

    repository.put_buffer("a.py", SHAPES)
    (tmp_path / "config/git/ignore").write_text("a.py\n*c.py\n")
    wait_until(lambda: set(held(repository)) == {":(odd)*.py", "scratch_1.py"}, lambda: held(repository), seconds=30)
    assert not (tmp_path / "ran").exists()


def test_a_rule_that_is_saved_while_git_answers_counts(tmp_path, monkeypatch):
    extras.run("git", "init", "--quiet", root := write_files(tmp_path, {"a.py": SHAPES}))
    ignores, files = ignoring.IgnoreRules.ignores, ignoring.IgnoredFiles()

    def answer_and_then_save(rules, path):
        answer = ignores(rules, path)
        write_files(root, {".git/info/exclude": "a.py\n"})
        return answer

    monkeypatch.setattr(ignoring.IgnoreRules, "ignores", answer_and_then_save)
    assert [files.why_ignored(root, root / "a.py", pytest.fail) for _ in range(2)] == [None, "git ignores it"]


def test_git_is_asked_about_an_open_file_again_only_when_a_rule_changes(tmp_path, monkeypatch):
    def counted(*arguments, original=ignoring.IgnoreRules):
        asked.append(arguments)
        return original(*arguments)

    extras.run("git", "init", "--quiet", write_files(tmp_path, {"docs/notes.md": ""}))
    monkeypatch.setattr(ignoring, "IgnoreRules", counted)
    monkeypatch.setattr(ignoring, "_ANSWER_SECONDS", 600)
    files, asked = ignoring.IgnoredFiles(), []
    for rules, reason in (
        ({}, None),
        ({".git/info/exclude": "*.md"}, "git ignores it"),
        ({"docs/.gitignore": "!*"}, None),
    ):
        write_files(tmp_path, rules)
        assert {files.why_ignored(tmp_path, tmp_path / "docs/notes.md", print) for _ in range(5)} == {reason}
    assert len(asked) == 3


@pytest.mark.parametrize("programs", [{}, {"git": "#!/bin/sh\nexit 1\n"}], ids=["absent", "broken"])
def test_without_git_a_file_that_a_rule_could_reach_counts_as_ignored(tmp_path, monkeypatch, programs):
    write_files(tmp_path, {"project/.gitignore": "own.py", "plain/own.py": "", **programs})
    for name in programs:
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    files = ignoring.IgnoredFiles()
    assert "not installed" in files.why_ignored(tmp_path, tmp_path / "project/own.py", print)
    assert files.why_ignored(tmp_path, tmp_path / "plain/own.py", print) is None
    with pytest.raises(InvalidValueError, match="needs git"):
        Repository(tmp_path / "project")


def test_a_folder_that_is_asked_for_by_name_is_read_though_git_ignores_it(read, tmp_path):
    extras.run("git", "init", "--quiet", write_files(tmp_path, {".gitignore": "*", "src/a.py": SHAPES}))
    assert set(held(read(tmp_path / "src"))) == {"a.py"}


def test_a_folder_inside_a_work_tree_keeps_the_rules_above_it(read, tmp_path):
    extras.run("git", "init", "--quiet", tmp_path)
    write_files(tmp_path, {".gitignore": "own_*", "src/own_notes.py": SHAPES, "src/a.py": SHAPES})
    assert set(held(read(tmp_path / "src"))) == {"a.py"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "PASSWORD=1\n"),
        (".env.production.sh", "PASSWORD=1\n"),
        ("deploy/server.key", "abc\n"),
        ("id_ed25519", "abc\n"),
        ("app/secrets.py", "PASSWORD = 'a'\n"),
        ("pem.py", 'KEY = """-----BEGIN RSA PRIVATE' + " KEY-----\n" + "abcd" * 16 + '"""\n'),
        ("cloud.js", "const id = 'AKIA" + "EXAMPLE0" * 2 + "';\n"),
        ("settings.py", "SECRET_KEY = '" + "a1b2" * 8 + "'\n"),
        *(
            ("settings.py", form.replace("§", "a1B2" * 8))
            for form in (
                'DB_PASSWORD: str = "§"',
                'PASSWORD    = b"§"',
                "'password' => '§'",
                "export DB_PASSWORD=§",
                'accessToken = "v2.§"',
                '#define PASSWORD "§"',
                "postgres://app:§@db/app",
                "postgres://app:x-y_§@db/app",
                "app.config['SECRET_KEY'] = '§'",
                "cfg['token'] = '§'",
                "KEY = os.environ.get('SECRET_KEY', '§')",
                "KEY = os.getenv('API_KEY') or '§'",
                "SECRET_KEY = (\n    'k#x(§'\n)",
                "secret_key_base = '§'",
                "const privateKey = '0x§'",
            )
        ),
        ("blob.c", b"int a;\0\0\1"),
        ("latin.py", "grün = 1\n".encode("latin-1")),
        ("app.min.js", "a();\n"),
        ("packed.js", "a();" * 2000),
        ("api_pb2.py", "a = 1\n"),
        ("parser.go", "// Code generated by a tool. DO NOT EDIT.\npackage a\n"),
        ("node_modules/a/index.js", "a();\n"),
        ("huge.py", "a = 1\n" * 200_000),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_secrets_and_files_that_nobody_wrote_are_left_out(read, tmp_path, name, text):
    repository = read(write_files(tmp_path, {name: text, "shapes.py": SHAPES}))
    if isinstance(text, str):
        repository.put_buffer(name, text)
    assert set(held(repository)) == {"shapes.py"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", '"""Helpers that do not modify their arguments."""\n'),
        ("a.py", "id: int  # auto-generated by the database\n"),
        ("a.py", 'token = "<|reserved_special_token_250|>"\npassword = read("db_password_for_region_1")\n'),
        ("a.py", 'private_key = "keys/deploy_ed25519_2024.pem"\nURL = f"postgres://{user}:{password}@db"\n'),
        ("credentials.go", "package auth\n"),
        ("Secrets.java", "class Secrets {}\n"),
    ],
)
def test_code_that_only_speaks_of_such_things_is_kept(read, tmp_path, name, text):
    assert held(read(write_files(tmp_path, {name: text}))) == {name: text}


@pytest.mark.parametrize(
    "name", ["env.production", "prod.env.bak", "tls.key~", "_netrc", ".dev.vars", ".m2/settings.xml", "db-secret.yaml"]
)
def test_other_spellings_and_backups_of_secret_files_are_secret(tmp_path, name):
    assert screening.is_secret_path(tmp_path / name, tmp_path)
    assert not screening.is_secret_path(tmp_path / "env.py", tmp_path)


def test_a_kubernetes_secret_is_one_unless_it_is_a_template():
    form = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: db\ndata:\n  url: §\n"
    assert [screening.holds_a_secret(form.replace("§", each)) for each in ("aGk=", "{{ .url }}")] == [True, False]


def test_a_short_password_is_blanked_and_its_file_is_kept(read, tmp_path):
    form = (
        """DB_PASSWORD = "§"\nlog_in(user="ann", password='§')\nenv["API_KEY"] = "§"\nask("Password: ").strip("!")\n"""
        'connect("redis://app:§@db:6379")\n'
    )
    assert held(read(write_files(tmp_path, {"a.py": form.replace("§", "hunter2")}))) == {"a.py": form.replace("§", "")}


def test_no_link_or_pipe_is_followed(read, tmp_path):
    write_files(tmp_path, {"outside/private.py": SHAPES, "root/own.py": SHAPES})
    (tmp_path / "root/file.py").symlink_to(tmp_path / "outside/private.py")
    (tmp_path / "root/folder").symlink_to(tmp_path / "outside")
    (tmp_path / "root/loop").symlink_to(tmp_path / "root")
    os.mkfifo(tmp_path / "root/pipe.py")
    assert set(held(read(tmp_path / "root"))) == {"own.py"}


@pytest.mark.parametrize(
    "data",
    [
        SHAPES.replace("\n", "\r\n").encode(),
        SHAPES.replace("\n", "\r").encode(),
        SHAPES.encode("utf-8-sig"),
        SHAPES.encode("utf-16"),
        SHAPES.strip().encode(),
    ],
    ids=["CRLF", "CR", "mark", "UTF-16", "no last line end"],
)
def test_a_file_is_read_however_it_was_saved(read, tmp_path, data):
    assert held(read(write_files(tmp_path, {"a.py": data}))) == {"a.py": SHAPES}


@pytest.mark.parametrize(
    ("module", "name", "limit", "told"),
    [(index, "MOST_CHARACTERS", 2 * len(SHAPES), "MB of source"), (folder, "MOST_FOLDERS", 3, "3 folders")],
)
def test_past_a_limit_it_says_so_once_and_keeps_the_rest(read, tmp_path, monkeypatch, module, name, limit, told):
    monkeypatch.setattr(module, name, limit)
    warnings = []
    repository = read(write_files(tmp_path, {f"{n}/a.py": SHAPES for n in range(5)}), warn=warnings.append)
    assert (len(held(repository)), [told in each for each in warnings]) == (2, [True])


def test_it_follows_the_disk(read, tmp_path):
    repository = read(write_files(tmp_path, {"a.py": "a = 1\n"}))

    def comes_to_hold(files):
        assert wait_until(lambda: held(repository) == files, lambda: held(repository), seconds=30)

    (tmp_path / "a.py").write_text("a = 2\n")
    comes_to_hold({"a.py": "a = 2\n"})
    (tmp_path / "a.py.tmp").write_text("a = 3\n")
    (tmp_path / "a.py.tmp").replace(tmp_path / "a.py")
    write_files(tmp_path, {"new/deep/b.py": "b = 1\n"})
    comes_to_hold({"a.py": "a = 3\n", "new/deep/b.py": "b = 1\n"})
    (tmp_path / "new").rename(tmp_path / "moved")
    comes_to_hold({"a.py": "a = 3\n", "moved/deep/b.py": "b = 1\n"})
    (tmp_path / "moved/deep/b.py").write_text("b = 2\n")
    (tmp_path / ".gitignore").write_text("a.py\n")
    comes_to_hold({"moved/deep/b.py": "b = 2\n"})
    shutil.rmtree(tmp_path / "moved")
    (tmp_path / ".gitignore").unlink()
    comes_to_hold({"a.py": "a = 3\n"})


def test_a_buffer_stands_in_for_its_file_until_it_is_closed(read, tmp_path):
    repository = read(write_files(tmp_path, {"a.py": "a = 1\n"}))
    repository.put_buffer("a.py", "a = 2\n")
    write_files(tmp_path, {"a.py": "a = 3\n", "b.py": "b = 1\n"})
    wait_until(lambda: "b.py" in held(repository))
    assert held(repository)["a.py"] == "a = 2\n"
    repository.put_buffer("a.py", None)
    assert held(repository)["a.py"] == "a = 3\n"


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InvalidValueError, match="gone is not a folder"):
        Repository(tmp_path / "gone")
