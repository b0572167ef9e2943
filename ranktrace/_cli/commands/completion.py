"""`trace completion`: prints the shell script for Tab completion, and answers that script."""

import click
from click import shell_completion
from click.shell_completion import CompletionItem, ShellComplete

# The shell sets this to ask for completions. click derives it from the command's name.
COMPLETION_VARIABLE = "_TRACE_COMPLETE"
_SHELLS = {
    "bash": shell_completion.BashComplete,
    "zsh": shell_completion.ZshComplete,
    "fish": shell_completion.FishComplete,
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script for Tab completion in your shell.

    \b
    eval "$(trace completion bash)"     in ~/.bashrc
    eval "$(trace completion zsh)"      in ~/.zshrc, after compinit
    trace completion fish > ~/.config/fish/completions/trace.fish
    """
    completer = _SHELLS[shell](context.find_root().command, {}, "trace", COMPLETION_VARIABLE)
    click.echo(completer.source())


def prepare_to_complete() -> None:
    """Make click's completer for each shell also offer rule names and files."""
    for completer in _SHELLS.values():
        extended = type(completer.__name__, (_RulesAndFiles, completer), {})
        shell_completion.add_completion_class(extended)


class _RulesAndFiles(ShellComplete):
    """A mixin that completes the words for which click has no suggestion."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        if found := super().get_completions(args, incomplete):
            return found
        if args == ["rules"]:
            from ranktrace._analyzer.rules import rules_and_experiments

            rules = [rule for rule in rules_and_experiments() if rule.name.startswith(incomplete)]
            return [CompletionItem(rule.name, help=rule.summary) for rule in rules]
        if args and not incomplete.startswith("-"):  # such as a script and its arguments
            return [CompletionItem(incomplete, "file")]
        return []
