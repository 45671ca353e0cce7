"""nnjit's overlay for `ai_edge_litert`. `nnjit.litert.install` makes it importable.

Each module in this directory shadows LiteRT's module of the same name, and re-exports nnjit's classes.
"""

from nnjit.litert import shadowing

__version__ = shadowing.EMULATED_LITERT_VERSION

shadowing.load_litert_package()  # if LiteRT is installed, its package replaces this one in sys.modules
