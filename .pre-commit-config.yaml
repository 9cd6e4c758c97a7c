# The project's own tools, from the active environment: pip install -e ".[test,lint]"
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: ruff check --fix, language: system, types_or: [python, pyi] }
      - { id: format, name: format, entry: ruff format, language: system, types_or: [python, pyi] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false }
      - { id: imports, name: imports, entry: lint-imports, language: system, files: ^src/, pass_filenames: false }
