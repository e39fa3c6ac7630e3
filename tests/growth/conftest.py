collect_ignore = ["published"]  # they need old releases, which `nox -s published` installs
