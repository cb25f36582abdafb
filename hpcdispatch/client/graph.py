"""TaskGraph: named tasks that are checked as a whole, and then submitted as futures."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

from hpcdispatch.client.futures import TaskFuture
from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.submit.task_files import (
    files_of,
    inputs_of,
    outputs_of,
    stamp_inputs,
    with_folders,
)
from hpcdispatch.errors import UsageError, UsageTypeError, suggest
from hpcdispatch.journal.records import Key
from hpcdispatch.options import changed
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.function import AnyCallable, name_arguments, parameters_of
from hpcdispatch.tasks.params.patterns import FileTree
from hpcdispatch.tasks.site import Input, Site
from hpcdispatch.tasks.values import Promise, promises_in


class GraphNode(Promise):
    """A task of a graph. Among another's arguments, it stands for its result."""

    def __init__(
        self,
        name: str,
        fn: AnyCallable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        after: list[Any],
        options: dict[str, Any],
    ) -> None:
        self.name = name
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.after, self.options = after, options
        self.bind(Key())

    def bind(self, key: Key, first_keys: Mapping[Key, Key] = {}) -> None:
        """Give it its key in a run, while its graph is being submitted."""
        Promise.__init__(self, key, first_keys)

    def __repr__(self) -> str:
        return f"<node {self.name!r}>"


Targets = Iterable[GraphNode | str] | GraphNode | str | None


class TaskGraph:
    """Tasks and what each needs, for `Dispatcher.run_graph`."""

    def __init__(self) -> None:
        self._nodes: dict[str, GraphNode] = {}

    def add(
        self,
        name: str,
        fn: AnyCallable,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        after: Iterable[GraphNode | str] | GraphNode | str = (),
        **options: Any,
    ) -> GraphNode:
        """Add a task. `after` takes nodes, or names added later. `options` are a Dispatcher's."""
        if not (isinstance(name, str) and name):
            raise UsageTypeError(f"A node's name comes first, as text: add('name', {name!r:.40}).")
        if name in self._nodes:
            raise UsageError(f"The graph already has a node {name!r}. Give this one another name.")
        if not isinstance(args, tuple | list):
            raise UsageTypeError(
                f"The args of {name!r} must be a tuple or list: args=({args!r:.40},)."
            )
        if options:
            TaskOptions(**options)
        earlier = [after] if isinstance(after, str | Promise) else list(after or ())
        self._nodes[name] = GraphNode(name, fn, tuple(args), dict(kwargs or {}), earlier, options)
        return self._nodes[name]

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return f"<TaskGraph of {len(self)} nodes>"

    def _find(self, wanted: object, where: str) -> GraphNode:
        name = wanted.name if isinstance(wanted, GraphNode) else str(wanted)
        node = self._nodes.get(name)
        if node is None or (isinstance(wanted, GraphNode) and node is not wanted):
            is_foreign = isinstance(wanted, GraphNode)
            advice = "It is from another graph." if is_foreign else suggest(name, self._nodes)
            raise UsageError(f"{where} {name!r}, which is not a node of this graph. {advice}")
        return node


class GraphPlan:
    """The nodes that the targets need, each after its dependencies. Making one checks them."""

    def __init__(self, graph: TaskGraph, targets: Targets, shared: TaskOptions, site: Site) -> None:
        self._site = site
        if not isinstance(graph, TaskGraph):
            raise UsageTypeError(f"run_graph takes a TaskGraph, not a {type(graph).__name__}.")
        if isinstance(targets, str | GraphNode):
            targets = [targets]
        nodes = list(graph._nodes.values())
        wanted = nodes if targets is None else [graph._find(t, "targets has") for t in targets]
        self.after: dict[GraphNode, list[Promise]] = {}
        #: The futures that nodes need, which are no part of the graph.
        self.futures: dict[GraphNode, list[Promise]] = {}
        self._needs: dict[GraphNode, list[GraphNode]] = {}
        self.options = {n: changed(shared, **n.options) if n.options else shared for n in nodes}
        self._add(graph, wanted)
        self._unmade_inputs: dict[GraphNode, list[Input]] = {}
        if any(options.inputs for options in self.options.values()):
            self._link_files(graph)
        labels = Counter(node.options.get("key") for node in self._needs)
        if repeated := [key for key, count in labels.items() if key is not None and count > 1]:
            raise UsageError(f"Several nodes have key={repeated[0]!r}. Give each its own, or none.")
        self.nodes = self._in_order([node for node in graph._nodes.values() if node in self._needs])

    def _add(self, graph: TaskGraph, nodes: Iterable[GraphNode]) -> list[GraphNode]:
        """Add nodes and their dependencies to the plan. Returns the new ones."""
        todo, new = list(nodes), []
        while todo:
            if (node := todo.pop()) not in self._needs:
                self._examine(graph, node)
                todo += self._needs[node]
                new.append(node)
        return new

    def _prefetch(self) -> None:
        site = self._site
        site.prefetch(files_of(site, n.fn, self.options[n], _params(n)) for n in self._needs)

    def _link_files(self, graph: TaskGraph) -> None:
        """Put each node after those that make its inputs, except any that depend on it."""
        self._prefetch()
        place = {node: index for index, node in enumerate(graph._nodes.values())}
        makers: defaultdict[str, list[GraphNode]] = defaultdict(list)
        within: defaultdict[str, list[GraphNode]] = defaultdict(list)
        for node, options in self.options.items():
            for path in outputs_of(self._site, node.fn, options, _params(node)):
                makers[path].append(node)
                for folder in with_folders(path)[1:]:
                    within[folder].append(node)
        todo, tree = sorted(self._needs, key=place.__getitem__), FileTree(self._site, makers)
        for node in todo:
            options = self.options[node]
            for each in inputs_of(self._site, options, _params(node)) if options.inputs else ():
                matches = tree.matches(each.pattern, makers.__contains__) if each.pattern else []
                needed = []
                for path in (each.path, *matches):
                    found = [m for p in with_folders(path) for m in makers.get(p, ())] or within[
                        path
                    ]
                    earlier = [m for m in found if place[m] < place[node]]
                    needed += earlier or [m for m in found if not self._leads_to(m, node)]
                self._needs[node] += needed
                todo += self._add(graph, needed)
                if not needed:
                    self._unmade_inputs.setdefault(node, []).append(each)

    def _leads_to(self, start: GraphNode, end: GraphNode) -> bool:
        """Whether `start` depends on `end`. A node outside the plan counts as independent."""
        seen, todo = {start}, [start]
        for node in todo:
            todo += (new := {*self._needs.get(node, ())} - seen)
            seen |= new
        return end in seen

    def _examine(self, graph: TaskGraph, node: GraphNode) -> None:
        where = f"{node.name!r} needs"
        try:
            promises = promises_in((node.args, node.kwargs))
        except Exception as error:
            raise UsageTypeError(
                f"The arguments of {node.name!r} cannot be pickled: {error}."
            ) from None
        self.after[node] = [
            each if isinstance(each, Promise) else graph._find(each, where) for each in node.after
        ]
        promises = [*promises, *self.after[node]]
        self._needs[node] = [graph._find(p, where) for p in promises if isinstance(p, GraphNode)]
        if len(promises) > len(self._needs[node]):
            self.futures[node] = [each for each in promises if not isinstance(each, GraphNode)]

    def _in_order(self, nodes: list[GraphNode]) -> list[GraphNode]:
        """The nodes in the order of adding if that suits their dependencies, or else sorted."""
        place = {node: index for index, node in enumerate(nodes)}
        if all(place[needed] < place[node] for node in nodes for needed in self._needs[node]):
            return nodes
        try:
            sorter = graphlib.TopologicalSorter({node: self._needs[node] for node in nodes})
            return list(sorter.static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(repr(node.name) for node in error.args[1][:20])
            raise UsageError(
                f"The graph has a cycle: {cycle}. Take one of those links out."
            ) from None

    def is_root(self, node: GraphNode) -> bool:
        return not (self._needs[node] or node in self.futures)

    def check_inputs(self, files: RunFiles) -> None:
        """Refuse missing inputs."""
        self._prefetch()
        for node, inputs in self._unmade_inputs.items():
            paths = files.resolve(inputs, is_later=lambda path: False)
            missing = (
                path for path in paths if not (self._site.exists(path) or files.is_made(path))
            )
            stamp_inputs(self._site, repr(node.name), missing)


def _params(node: GraphNode) -> dict[str, Any]:
    return name_arguments(parameters_of(node.fn), node.args, node.kwargs)


class GraphFutures(dict[str, TaskFuture]):
    """The future of each node that was run, by its name or by itself."""

    def __missing__(self, wanted: object) -> TaskFuture:
        if not isinstance(wanted, GraphNode):
            raise KeyError(wanted)
        return self[wanted.name]

    def as_completed(self, timeout: float | None = None) -> Iterator[tuple[str, TaskFuture]]:
        """Each name with its future, as soon as that has settled."""
        names: dict[Any, list[str]] = {}
        for name, future in self.items():
            names.setdefault(future, []).append(name)
        for settled in futures.as_completed(names, timeout):
            yield from ((name, self[name]) for name in names[settled])
