"""Random programs that mix the library's features, judged against the manual. Only public names are used.

    generator -> program -> runner (on memory, or on flaky) -> history -> checker

`python -m tests.combinations --help` says how to replay a seed. To add a feature:

1. Give it a field or a step in `program.py`. A default leaves the printed programs as they are.
2. Name it in `generator.FEATURES`, and generate it.
3. Perform it in `runner.py`, and record what happened in `history.py`.
4. Add what it promises to `checker.RULES`, and a history that breaks the promise to `test_checker.py`.
"""
