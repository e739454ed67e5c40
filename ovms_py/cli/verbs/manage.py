"""The verbs that serve, list and delete models."""

import logging
from argparse import Namespace
from dataclasses import replace
from functools import cache

from ovms_py.cli import modes, one_model, translate
from ovms_py.repository.config.catalog import RepositoryReader
from ovms_py.repository.config.graph import Graph

logger = logging.getLogger(__name__)


def serve(given: Namespace) -> None:
    one_model.check_flags(given)
    repository, warn = translate.repository(given), cache(logger.debug)  # no flag suits every kind of model

    def with_flags(graph: Graph) -> Graph:
        return Graph(graph.kind, {**graph.options, **translate.graph_options(given, graph, warn)})

    read_catalog = RepositoryReader(repository, translate.cache_dir(given), with_flags)
    read_catalog()  # a repository that is a file is refused before the server listens
    settings = replace(translate.server_settings(given, None), repository=repository, load_on_demand=True)
    modes.serve(settings, read_catalog)
