"""The best recipe that we have found for Tiny Shakespeare, in about 3 minutes on 2 CPU cores.

It is the base recipe, since shakespeare_search.py found nothing clearly better in that time.
"""

base = "shakespeare_base.py"
