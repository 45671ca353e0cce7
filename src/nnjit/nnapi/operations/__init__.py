"""The operator implementations, one module for each topic. Importing this package registers them."""

from nnjit.frontend.registry import import_operator_modules

import_operator_modules(__name__, __path__)
