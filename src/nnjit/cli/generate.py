"""nnjit generate"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from nnjit import tools
from nnjit.cli import flags
from nnjit.cli.terminal import print_json, print_notes, write_text
from nnjit.tools.generation.generator import Generation
from nnjit.tools.generation.options import GenerationOptions
from nnjit.tools.io.files import decode_text
from nnjit.tools.io.formatting import format_count


def generate(
    model: flags.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or - to read standard input.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    chat: Annotated[bool, typer.Option(help="Format the prompt with the chat template, or continue it.")] = True,
    max_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="Stop after this many tokens.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 takes the most probable token.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, metavar="K", help="Sample the K most probable tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="P", help="Sample the most probable tokens that sum to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Make sampling repeatable.")] = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A tokenizer.json, a SentencePiece model, or a Hugging Face directory."),
    ] = None,
    chat_template: Annotated[Path | None, typer.Option(metavar="FILE", help="A Jinja chat template.")] = None,
    member: flags.Member = None,
    threads: flags.Threads = None,
    precision: flags.PrecisionName = None,
    backend: flags.BackendName = "native",
    cache: flags.Cache = True,
    json: flags.Json = False,
) -> None:
    """Stream a language model's reply to a prompt.

    Sampling defaults to the bundle's settings, or else to the most probable token.
    """
    options = GenerationOptions(
        member=member,
        tokenizer=tokenizer,
        chat_template=chat_template,
        threads=threads,
        backend=backend,
        cache=cache,
        precision=precision,
        chat=chat,
        system=system,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        max_tokens=max_tokens,
        stop=stop or (),
    )
    prompt = decode_text(sys.stdin.buffer.read()) if prompt == "-" else prompt
    generation = tools.generate(model, prompt, options, on_text=None if json else write_text)
    if json:
        print_json(generation)
        return
    if not generation.text.endswith("\n"):
        write_text("\n")
    if generation.stop_reason == "cache_full":
        print_notes(["the text ends here, because the model's KV cache is full"])
    print(_format_rates(generation), file=sys.stderr)


def _format_rates(generation: Generation) -> str:
    phases = {
        "prompt": (generation.prompt_tokens, generation.prefill_tokens_per_second),
        "generated": (generation.tokens, generation.decode_tokens_per_second),
    }
    return "; ".join(
        f"{name}: {format_count(len(tokens), 'token')}" + (f", {rate:.1f} tokens/s" if rate else "")
        for name, (tokens, rate) in phases.items()
    )
