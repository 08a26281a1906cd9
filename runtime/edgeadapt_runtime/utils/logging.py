"""The `edgeadapt` logger, which applications may configure."""

import logging

logger = logging.getLogger("edgeadapt")
