"""The table for test_answers.py: ordinary calls, each with an edit.

In any text, `<<a|b>>` is `a` at first and `b` after the edit. All cases share one folder and one
script, in which `script` comes first and `call` is then made both directly and as a task.
"""

from dataclasses import dataclass, field


@dataclass
class Case:
    #: A function and its arguments.
    call: str
    #: What the stop must name. NEW stands for another task, and None for reuse with no stop.
    named: str | None
    script: str = ""
    files: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    #: Keywords of `options`.
    options: str = ""
    #: What the task gives, where the direct call would give something else.
    wanted: str = ""
    #: Whether the direct call gives another answer in each process.
    is_of_the_process: bool = False


NEW = "a new task"
EXTENSION = """
#include <Python.h>
static PyObject *k(PyObject *self, PyObject *none) { return PyLong_FromLong(<<1|5>>); }
static PyMethodDef methods[] = {{"k", k, METH_NOARGS, 0}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "kernel", 0, -1, methods};
PyMODINIT_FUNC PyInit_kernel(void) { return PyModule_Create(&module); }
"""


def module(name, source, named, changes="", call="f", **more):
    """A case whose function is in a module, which the script imports and may then change."""
    files = {f"{name}.py": source, **more.pop("files", {})}
    return Case(f"{name}.{call}", named, f"import {name}\n{changes}", files, **more)


def shell(line, named, files={}, **more):  # noqa: B006
    return Case(f"hd.Command({line!r})", named, files=files, **more)


def package(name, version, source, folder=None):
    info = f"site-packages/{name}-{version}.dist-info"
    files = {f"site-packages/{name}/__init__.py": source, f"{info}/RECORD": f"{name}/__init__.py,,"}
    if folder:
        files[f"{info}/direct_url.json"] = f'{{"url": "file://{folder}", "dir_info": {{}}}}'
    return files


MODULE_STATE = {
    "an array that is replaced": module(
        "grid",
        "import numpy as np\nGRID = np.zeros(3)\ndef f(): return GRID.sum()",
        "grid.GRID",
        "grid.GRID = np.ones(<<3|4>>)",
    ),
    "an item, beside one that the node computes": module(
        "item",
        "import os\nCFG = {'n': 1, 'job': 'HPCDISPATCH_JOB' in os.environ, 'gone': 0}\n"
        "def f(): return CFG",
        "item.CFG",
        "item.CFG['n'] = <<5|6>>\ndel item.CFG['gone']",
        wanted="{'n': <<5|6>>, 'job': True}",
    ),
    "a choice that the script pins, though this host's import agrees": module(
        "pinned",
        "import os\nDEVICE = 'cuda' if 'HPCDISPATCH_JOB' in os.environ else 'cpu'\n"
        "def f(): return DEVICE",
        None,
        "pinned.DEVICE = 'cpu'",
    ),
    "a field, through another module's name for the object": module(
        "alias",
        "from options import settings\ndef f(): return settings.inner['scale'][0]",
        "alias.settings",
        "import options\noptions.settings.inner['scale'][0] = <<5|6>>",
        files={
            "options.py": "import dataclasses\n@dataclasses.dataclass(frozen=True)\n"
            "class Settings: inner: dict\nsettings = Settings({'scale': [1]})"
        },
    ),
    "a class attribute, through an argument": module(
        "klass",
        "class Base: rate = 1\nclass Model(Base): pass\ndef f(model): return model.rate",
        "klass.Base.rate",
        "klass.Base.rate = <<2|3>>",
        call="f, klass.Model()",
    ),
    "a function that is wrapped in its own place": module(
        "wrapped",
        "def g(): return 1\ndef f(): return g()",
        "wrapped.g",
        "def times(k, g): return functools.wraps(g)(lambda: k * g())\n"
        "wrapped.g = times(<<2|3>>, wrapped.g)",
    ),
    "a default": module(
        "default", "def f(k=1): return k", NEW, "default.f.__defaults__ = (<<2|3>>,)"
    ),
    "what a setter has set": module(
        "setter",
        "K = None\ndef configure(k):\n global K\n K = k\ndef f(): return K",
        "setter.K",
        "setter.configure(<<2|3>>)",
    ),
    "a value computed from a changed one": Case(
        "derived.f",
        "derived.SQUARE",
        "import source\nsource.N = <<2|3>>\nimport derived",
        {
            "source.py": "N = 1",
            "derived.py": "import source\nSQUARE = source.N ** 2\ndef f(): return SQUARE",
        },
    ),
    "a list in the order of a set": module(
        "labels",
        "L = list({*'abcdefghijk'})\ndef f(): return L",
        "labels.L",
        "labels.L[0] = <<1|2>>",
        is_of_the_process=True,
    ),
    "a configuration that is made on first use": module(
        "lazy",
        "P = None\ndef get():\n global P\n if P is None: P = {'k': 1}\n return P\n"
        "def f(): return get()['k']",
        "lazy.P",
        "lazy.get()['k'] = <<2|3>>",
    ),
    "a configuration in functools.cache": module(
        "cached",
        "import functools\n@functools.cache\ndef config(): return {'k': 1}\n"
        "def f(): return config()['k']",
        "cached.config()",
        "config = cached.config()\nconfig.update(k=<<2|3>>)",
    ),
    "a thread's own attribute": module(
        "local",
        "import threading\nSTATE = threading.local()\nSTATE.k = 1\ndef f(): return STATE.k",
        "local.STATE",
        "local.STATE.k = <<2|3>>",
    ),
    "a class that holds one of itself": module(
        "single",
        "class P:\n def __init__(self, k): self.k = k\nP.USUAL = P(1)\ndef f(): return P.USUAL.k",
        "single.P.USUAL",
        "single.P.USUAL.k = <<2|3>>",
    ),
    "a registry that another module fills": module(
        "registry",
        "TABLE = {}\ndef f(): return TABLE['a']()",
        "filler.a",
        "import filler",
        files={"filler.py": "import registry\ndef a(): return <<1|2>>\nregistry.TABLE['a'] = a"},
    ),
    "random weights that the script has trained": module(
        "weights",
        "import numpy as np\nW = np.random.rand(2)\ndef f(): return W.tolist()",
        "weights.W",
        "weights.W[:] = <<1|2>>",
    ),
    "a seed from the clock that the script has set": module(
        "clock",
        "import time\nSEED = int(time.time())\ndef f(): return SEED",
        "clock.SEED",
        "clock.SEED = <<1|2>>",
    ),
    "a flag that is parsed on import": module(
        "flags",
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--scale', default=1)\n"
        "args = p.parse_known_args()[0]\ndef f(): return args.scale",
        "flags.args",
    ),
    "the command line in the task": Case("argv", "sys.argv", "def argv(): return sys.argv[1:3]"),
    "a file that is read on import": module(
        "loaded",
        "import json\nCFG = json.load(open('loaded.json'))\ndef f(): return CFG",
        "loaded.CFG",
        files={"loaded.json": "[<<1|2>>]"},
    ),
    "a global of an installed package": Case(
        "tuned",
        "library.SCALE",
        "import library\nlibrary.SCALE = <<2|3>>\ndef tuned(): return library.f()",
        package("library", "1.0", "SCALE = 1\ndef f(): return SCALE"),
    ),
    "decimal's precision": Case(
        "third",
        "decimal's precision",
        "import decimal\ndecimal.getcontext().prec = <<5|6>>\n"
        "def third(): return str(decimal.Decimal(1) / 3)",
    ),
    "the arguments of a named task": module(
        "named",
        "class P:\n k = 1",
        None,
        "named.P.k = 2\ndef k_of(p, _): return p.k\nnamed.f = k_of",
        call="f, named.P(), <<1|2>>",
        options="key='named'",
    ),
    "the umask": Case(
        "umask", None, "os.umask(0o027)\ndef umask():\n os.umask(old := os.umask(0))\n return old"
    ),
}

#: A table of their own, since each slot of their script spends a second on importing them.
LIBRARY_SETTINGS = {
    "scikit-learn's configuration": Case(
        "configured",
        "scikit-learn's configuration",
        "import sklearn\nsklearn.set_config(working_memory=<<5|6>>)\n"
        "def configured(): return sklearn.get_config()['working_memory']",
    ),
    "print options": Case(
        "printed",
        None,
        "import pandas\nnp.set_printoptions(precision=2)\n"
        "pandas.set_option('display.precision', 3)\n"
        "def printed(): return str(np.ones(1) / 3), str(pandas.Series([1 / 3]))",
    ),
}

CODE = {
    "loaded by path": Case(
        "by_path",
        "energy",
        "by_path = runpy.run_path('a/model.py')['energy']",
        {"a/model.py": "K = 2\ndef energy(): return K * <<1|7>>"},
    ),
    "of the same name, from another path": Case(
        "runpy.run_path('<<b|c>>/model.py')['energy']",
        NEW,
        files={"b/model.py": "def energy(): return 3", "c/model.py": "def energy(): return 4"},
    ),
    "generated": Case("made['f']", NEW, "exec('def f(): return k + 1', made := {'k': <<1|2>>})"),
    "generated, among the globals": Case(
        "use_made",
        "other",
        "exec('def g(): return <<1|2>>', ns := {})\nother = ns['g']\n"
        "def use_made(): return other()",
    ),
    "reached through getattr": module(
        "dynamic",
        "import steps\ndef f(name): return getattr(steps, name)()",
        "steps.second",
        call="f, 'second'",
        files={"steps.py": "def second(): return <<1|2>>"},
    ),
    "reached through __subclasses__": module(
        "kinds",
        "class A: pass\nclass B(A):\n def k(): return <<1|2>>\n"
        "def f(): return A.__subclasses__()[0].k()",
        "kinds.B.k",
    ),
    "reached through globals()": module(
        "table",
        "def one(): return <<1|2>>\ndef f(name): return globals()[name]()",
        "table.one",
        call="f, 'one'",
    ),
    "a script's global that is named in text": Case(
        "optional", "OFFSET", "OFFSET = <<1|2>>\ndef optional(): return globals().get('OFFSET', 0)"
    ),
    "imported by name in the task": Case(
        "plug, 'plugin'",
        "plugin_helper.py",
        "def plug(name): return importlib.import_module(name).f()",
        {
            "plugin.py": "from plugin_helper import f",
            "plugin_helper.py": "def f(): return <<1|22>>",
        },
    ),
    "a compiled extension": Case(
        "compiled",
        "the extension kernel",
        "from kernel import k as kernel_k\ndef compiled(): return kernel_k()",
        {"kernel.c": EXTENSION},
    ),
    "a C library": module(
        "foreign",
        "import ctypes\nlib = ctypes.CDLL('./libk.so')\ndef f(): return lib.k()",
        "libk.so",
        files={"libk.c": "int k(void) { return <<1|2>>; }"},
    ),
    "a package from a local folder": Case(
        "mine.f",
        "mine.f",
        "import mine",
        package("mine", "0.1", "def f(): return <<1|2>>", folder="/"),
    ),
    "data in a package from a local folder": Case(
        "shipped.f",
        "shipped/k.txt",
        "import shipped",
        package("shipped", "0.1", "def f(): return open(__path__[0] + '/k.txt').read()", folder="/")
        | {"site-packages/shipped/k.txt": "<<1|2>>"},
    ),
    "a package's version": Case(
        "upgraded",
        "the package theirs (from 1.0 to 2.0)",
        "def upgraded():\n import theirs\n return theirs.V",
        package("theirs", "<<1.0|2.0>>", "V = <<1|2>>"),
    ),
    "a default in pydantic": Case(
        "validated",
        "the fields of Checked",
        "import pydantic\nclass Checked(pydantic.BaseModel):\n factor: int = <<2|3>>\n"
        "def validated(): return Checked().factor",
    ),
    "a default in a generated class": Case(
        "generated_default",
        "Made",
        "import dataclasses\nMade = dataclasses.make_dataclass('Made', [('k', int, <<2|3>>)])\n"
        "def generated_default(): return Made().k",
    ),
    "a default in msgspec": module(
        "structs",
        "import msgspec\nclass S(msgspec.Struct):\n k: int = <<2|3>>\ndef f(): return S().k",
        "the fields of structs.S",
    ),
}

SPLINE = """
import numpy as np, scipy.interpolate, scipy.spatial
x = np.arange(9.0)
spline = scipy.interpolate.UnivariateSpline(x, x * {})
tree = scipy.spatial.KDTree(np.random.default_rng(0).random((50, 2)) * {})
def f(): return round(float(spline(2.5)), 6), tree.query([0, 0])[0]
"""
VALUES = {
    "a spline": module("spline", SPLINE.format("<<1|2>>", 1), "spline.spline"),
    "a tree": module("tree", SPLINE.format(1, "<<1|2>>"), "tree.tree"),
    "a dict's order": Case(
        "first", "ORDER", "ORDER = dict.fromkeys('<<ab|ba>>')\ndef first(): return [*ORDER][0]"
    ),
    "an object of a library": Case(
        "wrap",
        "WRAPPER",
        "import textwrap\nWRAPPER = textwrap.TextWrapper(<<3|9>>)\n"
        "def wrap(): return WRAPPER.wrap('aa bb')",
    ),
    "a file mapped into memory": module(
        "mapped",
        "import numpy as np\nM = np.memmap('mapped.bin', 'u1', 'r')\ndef f(): return int(M[0])",
        "mapped.bin",
        files={"mapped.bin": "<<a|b>>"},
    ),
}

FILES = {
    "opened": Case(
        "opened, 1",
        "the file opened1.txt",
        "def opened(i): return Path(f'opened{i}.txt').read_text()",
        {"opened1.txt": "<<a|b>>"},
    ),
    "opened by another call of that function": Case("opened, 2", None, files={"opened2.txt": "c"}),
    "read by NumPy": Case(
        "by_numpy",
        "numbers.txt",
        "def by_numpy(): return np.loadtxt('numbers.txt').sum()",
        {"numbers.txt": "1 <<2|3>>"},
    ),
    "listed": Case(
        "listed",
        "the files in inbox",
        "def listed(): return sorted(os.listdir('inbox'))",
        {"inbox/a": "", "inbox/<<a|b>>": ""},
    ),
    "matched": Case(
        "matched",
        "the matches of *.dat",
        "def matched(): return len([*Path().glob('*.dat')])",
        {"a.dat": "", "<<a|b>>.dat": ""},
    ),
    "absent at first": Case(
        "override",
        "override.txt",
        "def override(): return os.path.exists('override.txt')",
        {"<<nothing|override>>.txt": "k=2"},
    ),
    "an argument for a C library": Case(
        "by_c, 'for_c.txt'",
        "for_c.txt",
        "def by_c(path): return os.read(ctypes.CDLL(None).open(path.encode(), 0), 9)",
        {"for_c.txt": "<<a|b>>"},
    ),
    "opened by h5py": module(
        "hdf",
        "import h5py\ndef f(i):\n with h5py.File(f'run{i}.h5') as file: return int(file['k'][()])",
        "run1.h5",
        "with hdf.h5py.File('run1.h5', 'w') as file: file['k'] = <<1|2>>",
        call="f, 1",
    ),
    "opened by netCDF4": module(
        "era",
        "import netCDF4\ndef f(i):\n with netCDF4.Dataset(f'era{i}.nc') as file:\n"
        "  return int(file.k), isinstance(file, netCDF4.Dataset)",
        "era1.nc",
        "with era.netCDF4.Dataset('era1.nc', 'w') as file: file.k = <<1|2>>",
        call="f, 1",
    ),
    "opened for updating, and left as it is": Case(
        "updating",
        "updating.bin",
        "def updating(): return int(np.memmap('updating.bin')[0])",
        {"updating.bin": "<<a|b>>"},
    ),
    "read in joblib's process": module(
        "spread",
        "import joblib\ndef read(i): return open(f'spread{i}.txt').read()\n"
        "def f(): return joblib.Parallel(2)([joblib.delayed(read)(0)])",
        "spread0.txt",
        files={"spread0.txt": "<<a|b>>"},
    ),
    "read again by a process that has outlived its task": Case(
        "spread.f", "spread0.txt", options="version='again'"
    ),
    "read in a pool's process": module(
        "pooled",
        "import multiprocessing\ndef read(i): return open(f'pooled{i}.txt').read()\n"
        "def f():\n with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "  return pool.map(read, [0])",
        "pooled0.txt",
        files={"pooled0.txt": "<<a|b>>"},
    ),
    "a program that a function runs": Case(
        "run_tool",
        "tool.sh",
        "def run_tool(): return subprocess.check_output('sh tool.sh', shell=True)",
        {"tool.sh": "echo <<1|2>>"},
    ),
    "a script": Case(
        "hd.Command(['./run.sh'])", "run.sh", files={"run.sh": "#!/bin/sh\necho <<1|2>>"}
    ),
    "a program on PATH": shell(
        "solver", "the program solver", {"bin/solver": "#!/bin/sh\necho <<1|2>>"}
    ),
    "what a script sources": shell(
        "bash tools/main.sh",
        "tools/common.sh",
        {
            "tools/main.sh": '# It\'s ours.\nsource "$(dirname "$0")/common.sh"\necho $K',
            "tools/common.sh": "K=<<1|2>>",
        },
    ),
    "what a script imports": shell(
        "python -B tools/main.py",
        "tools/parts/a.py",
        {"tools/main.py": "from parts import a\nprint(a.K)", "tools/parts/a.py": "K = <<1|2>>"},
    ),
    "what a script imports from a folder that it adds": shell(
        "taskset -c 0-999 python -B adds.py",
        "lib/helper.py",
        {
            "adds.py": "import sys\nsys.path.insert(0, 'lib')\nimport helper",
            "lib/helper.py": "print(<<1|2>>)",
        },
    ),
    "a module from another folder on PYTHONPATH": shell(
        "python -Bc 'import versioned'",
        "the module versioned.py",
        {"v1/versioned.py": "print(1)", "v2/versioned.py": "print(2)"},
        variables={"PYTHONPATH": "v<<1|2>>"},
    ),
    "a folder of many files": shell(
        "grep -rh . crowd",
        "crowd/",
        {f"crowd/{n}": "" for n in range(300)} | {"crowd/k": "<<1|22>>"},
    ),
    "a name that a script fills in": shell(
        "python fills.py 7",
        "conf/in_7.txt",
        {
            "fills.py": "import os, sys\n"
            "print(open(os.path.join('conf', f'in_{sys.argv[1]}.txt')).read())",
            "conf/in_7.txt": "<<1|2>>",
        },
    ),
    **{
        f"a name that Python {how}": shell(
            f"python {how}.py 7",
            f"{how}/in_007.txt",
            {
                f"{how}.py": f"import pathlib, sys\nn = int(sys.argv[1])\nD = {how!r}\n"
                f"print(open({path}).read())",
                f"{how}/in_007.txt": "<<1|2>>",
            },
        )
        for how, path in {
            "joins": "pathlib.Path(D) / f'in_{n:03d}.txt'",
            "formats": "f'{D}/in_%03d.txt' % n",
            "adds_up": "D + '/in_00' + str(n) + '.txt'",
        }.items()
    },
    **{
        f"a name that bash gets by {how}": shell(
            f"bash {how}.sh -n 2",
            f"{how}_{end}.txt",
            {
                f"{how}.sh": script.replace("NAME", how),
                f"{how}_{end}.txt": "<<1|2>>",
                f"{how}.env": f"BASE={how}",
                f"{how}.list": "a x\nb y",
                f"{how}_inner.sh": "cat ${BASE}_$1.txt",
            },
        )
        for how, end, script in [
            ("function", 2, 'main() { local n=$2; cat NAME_$n.txt; }; main "$@"'),
            ("declare", 2, "declare n=$2; cat NAME_$n.txt"),
            ("local", 2, 'f() { local -r n=$2; cat NAME_$n.txt; }; f "$@"'),
            ("shift", 2, "shift; n=$1; cat NAME_$n.txt"),
            ("getopts", 2, "while getopts n: f; do N=$OPTARG; done; cat NAME_$N.txt"),
            ("source", 2, "source ./NAME.env; cat ${BASE}_$2.txt"),
            ("export", 2, "export BASE=NAME; bash NAME_inner.sh $2"),
            ("printf", "002", 'id=$(printf "%03d" $2); cat NAME_$id.txt'),
            ("sum", 1, "cat NAME_$(($2 - 1)).txt"),
            ("sed", "b", 'n=$(sed -n "${2}p" NAME.list | cut -d" " -f1); cat NAME_$n.txt'),
            ("read", "x", "while read -r a b; do cat NAME_$b.txt || true; done < NAME.list"),
            ("cp", 2, "mkdir -p into; cp -t into NAME.env NAME_2.txt; cat into/NAME_2.txt"),
        ]
    },
    "a Python script whose interpreter is in a folder like josh": shell(
        "python -B of_josh",
        "joshs.py",
        {"of_josh": "#!/home/josh/bin/python\nimport joshs", "joshs.py": "print(<<1|2>>)"},
    ),
    "a line of a list": Case(
        "line",
        "lines.txt",
        "import linecache\ndef line(): return linecache.getline('lines.txt', 1)",
        {"lines.txt": "<<1|2>>"},
    ),
    "a script's own folder, the long way": shell(
        "bash tools/long.sh",
        "tools/long.env",
        {
            "tools/long.sh": 'D=$( cd -- "$( dirname -- "${BASH_SOURCE[0]}" )" &> /dev/null '
            '&& pwd )\n. "$D/long.env"',
            "tools/long.env": "echo <<1|2>>",
        },
    ),
    "a loop, braces and a trimmed name": shell(
        "for s in a_1.fq b_1.fq; do cat ${s%_1.fq}_{2,3}.fq; done",
        "b_3.fq",
        {"a_2.fq": "", "a_3.fq": "", "b_2.fq": "", "b_3.fq": "<<1|2>>"},
    ),
    "what a line looks for": shell(
        "if [ -f extra.txt ]; then echo 1; fi", "extra.txt", {"<<other|extra>>.txt": "a"}
    ),
    "after a flag": shell("sed --file=edit.sed <<< a", "edit.sed", {"edit.sed": "s/a/<<b|c>>/"}),
    "filled in": Case(
        "hd.Command('cd sub && sort < {name}.txt'), **{'name': 'x y'}",
        "sub/x y.txt",
        files={"sub/x y.txt": "<<1|2>>"},
    ),
    "in a folder that is named": shell(
        "grep -r . reads", "reads/deep/a", {"reads/deep/a": "<<1|2>>"}
    ),
}

VARIABLES = {
    "asked for": Case(
        "genome",
        "the variable GENOME",
        "def genome(): return os.getenv('GENOME')",
        variables={"GENOME": "<<mouse|human>>"},
    ),
    "unset at first": Case(
        "unset",
        "the variable LATER",
        "def unset(): return 'LATER' in os.environ",
        variables={"<<OTHER|LATER>>": "1"},
    ),
    "taken from a copy": Case(
        "copied",
        "the variable COPIED",
        "def copied(): return dict(os.environ)['COPIED']",
        variables={"COPIED": "<<1|2>>"},
    ),
    "in a line": shell('printf "${KMER:-3}"', "the variable KMER", variables={"KMER": "<<5|7>>"}),
    "in arithmetic": shell("echo $((STEPS * 2))", "STEPS", variables={"STEPS": "<<5|7>>"}),
    "env": Case(
        "given",
        "`env`",
        "def given(): return os.getenv('GIVEN')",
        options="env={'GIVEN': <<1|2>>}",
        wanted="'<<1|2>>'",
    ),
    "ranks": Case("abs, -1", "`ranks`", options="ranks=<<1|None>>", wanted="<<[1]|1>>"),
}

NO_CHANGE = {
    "the same spline and tree": module("same", SPLINE.format(1, 1) + "# <<a|b>>", None),
    "what describes the process": module(
        "process",
        "import os, time, socket\nPID, BORN = os.getpid(), time.time()\n"
        "HOST = socket.gethostname()\ndef f(): return PID == os.getpid(), BORN > 0, bool(HOST)",
        None,
    ),
    "a logger, a lock and a connection": module(
        "tools_of",
        "import logging, sqlite3, threading\nlog, lock, db = logging.getLogger('a'), "
        "threading.Lock(), None\ndef connect():\n global db\n db = db or sqlite3.connect('')\n"
        "def f():\n with lock: connect(); log.debug('x'); return bool(db)",
        None,
        "tools_of.log.setLevel(<<10|20>>)\n<<tools_of.connect()|>>",
    ),
    "a cache": module(
        "memo",
        "SEEN = {}\ndef f(n):\n if n not in SEEN: SEEN[n] = n * n\n return SEEN[n]",
        None,
        "memo.f(<<1|2>>)",
        call="f, 3",
    ),
    "a cached property": module(
        "lazily",
        "import functools\nclass K:\n @functools.cached_property\n def r(self): return 1\n"
        "k = K()\ndef f(): return k.r",
        None,
        "<<|lazily.f()>>",
    ),
    "a folder that a line makes": shell(
        "mkdir -p logs; cp kept.yaml used.yaml",
        None,
        {"logs/<<a|b>>": "", "kept.yaml": "a", "used.yaml": "<<b|c>>"},
    ),
    "a star that matches no files": shell(
        "case a in *) echo $((2 * 3));; esac; [[ a == * ]]; expr 2 \\* 3; cat <<END\n2 * 3\nEND",
        None,
    ),
    "a constant getattr": module(
        "constant",
        "import knobs\ndef f(): return getattr(knobs, 'used', 0)",
        None,
        files={"knobs.py": "used, unused = 1, <<1|2>>"},
    ),
    "a renewed credential": module(
        "secret",
        "import os\nTOKEN = os.environ['API_TOKEN']\nHEADERS = {'auth': 'Bearer ' + TOKEN}\n"
        "def f(): return len(TOKEN + HEADERS['auth'] + os.environ['API_TOKEN']"
        " + open('.netrc').read())",
        None,
        variables={"API_TOKEN": "a-long-secret-<<1|2>>"},
        files={".netrc": "<<1|2>>"},
    ),
    "another terminal": Case(
        "terminal",
        None,
        "def terminal(): return os.getenv('TERM', '')[:0], len(os.environ.copy()) > 0",
        variables={"TERM": "<<xterm|screen>>", "UNREAD": "<<1|2>>"},
    ),
    "a comment in a script": shell(
        "./noted.sh",
        None,
        {"noted.sh": "#!/bin/sh\necho \"it's\"\n# <<a|It's b.>>\necho 1 # <<c|d>>"},
    ),
    "a comment in a module that warns": module(
        "warns",
        "import inspect, traceback # <<a|b>>\n"
        "def f(): return bool(traceback.format_stack() and inspect.getsource(f))",
        None,
    ),
    "a shared log": Case(
        "logs, 'shared.log'",
        None,
        "def logs(path):\n before = open(path).read()\n open(path, 'a').write('x')",
        {"shared.log": "<<a|b>>"},
    ),
    "a command's own outputs": shell(
        "echo 1 >> all.log; echo $$ | tee pid.txt > /dev/null",
        None,
        {"all.log": "<<a|b>>", "pid.txt": "<<a|b>>"},
    ),
    "an empty file as a signal": Case(
        "unless_stopped",
        None,
        "def unless_stopped(): return os.path.exists('stop')",
        {"<<go|stop>>": ""},
        wanted="False",
    ),
    "an input that has been deleted": Case(
        "deleted",
        None,
        "def deleted(): return open('deleted.txt').read()",
        {"<<deleted|moved>>.txt": "a"},
        wanted="'a'",
    ),
    "files of the system and of caches": Case(
        "system",
        None,
        "def system(): return bool(open('/proc/uptime').read() + open('.cache/x').read())",
        {".cache/x": "<<a|b>>"},
    ),
    "other files beside those that match": Case(
        "few",
        None,
        "def few(): return glob.glob('*.fq')",
        {"a.fq": "", "<<b|c>>.png": ""},
    ),
    "a package that the task does not use": Case(
        "abs, -2", None, "import unused", package("unused", "<<1.0|2.0>>", "")
    ),
}

TABLES = {
    "module state": MODULE_STATE,
    "library settings": LIBRARY_SETTINGS,
    "code and values": CODE | VALUES,
    "files and variables": FILES | VARIABLES,
    "no change": NO_CHANGE,
}

#: What differs for a run that is reached by ssh, where the umask is the cluster's.
ON_A_CLUSTER = {
    "the umask": {"wanted": "0o022"},
}
