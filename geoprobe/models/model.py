"""A language model as users see it: texts in, states and heads out."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from geoprobe.core.arrays import in_float32
from geoprobe.core.checks import as_count, as_key, as_tokens
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head
from geoprobe.core.origin import ModelIdentity
from geoprobe.core.place import FINAL, Place
from geoprobe.core.words import Tokens
from geoprobe.data.concepts.concept import Concept, as_concept
from geoprobe.data.messages import Messages, as_chat, as_messages, is_chat
from geoprobe.data.spacing import as_space
from geoprobe.data.tables.cells import is_list, listed
from geoprobe.models import sampling
from geoprobe.models.checkpoint import Checkpoint
from geoprobe.models.network import Network, PersistentSteering, pad_rows, unembed
from geoprobe.models.text.chat import ChatTemplate, Prompt
from geoprobe.models.text.tokenizer import Tokenizer
from geoprobe.models.text.vocabulary import Partition, partition


def _list_texts(texts: Any, name: str) -> list[Any]:
    """Returns `texts` as a list. Refuses a table, since iterating one yields its column names."""
    if hasattr(texts, "columns") or hasattr(texts, "column_names"):
        raise InputError(f"{name} is a table; pass its column of texts, as in table['text'].")
    return listed(texts)


def as_texts(texts: str | Sequence[str], name: str) -> list[str]:
    """Returns `texts` as a non-empty list of strings, or raises an error that calls them `name`.

    A single string counts as one text.
    """
    texts = _list_texts(texts, name)
    wrong = [row for row, text in enumerate(texts) if not isinstance(text, str)]
    if wrong or not texts:
        cause = f"row {wrong[0]} is {texts[wrong[0]]!r:.40}" if wrong else "it is empty"
        raise InputError(f"{name} must be a list of strings, but {cause}.")
    return texts


def architecture_of(config: Any) -> dict[str, Any]:
    """The type and depth that a transformers configuration gives its text model."""
    text = config.get_text_config()
    return {"model_type": text.model_type, "layers": getattr(text, "num_hidden_layers", None)}


class Batch(NamedTuple):
    """Texts as token ids, padded on the right. `Model.tokenize` makes it for `forward`.

    Attributes:
        tokens: (n, length).
        mask: (n, length): false at the padding.
        last: (n,): the position of each text's last token.
        after_opening: (n, length): the tokens that `attach` edits, which are all but the opening's.
    """

    tokens: Any
    mask: Any
    last: Any
    after_opening: Any


@jax.tree_util.register_pytree_node_class
class Model:
    """A language model and its tokenizer, made by `load_model`.

    docs/api.md lists the methods that users call; the rest serve the studies. A model is a pytree
    of its weights, so that `jax.jit` takes it as an argument.

    Attributes:
        name: The hub name or folder that it was loaded from.
        revision: The hub's commit; None for a folder.
        dtype: The type of the layers' weights.
        masked: Whether it predicts a masked word, and so cannot be sampled.
        layers: The number of its blocks.
        opening: The text that starts every context.
        has_template: Whether it has a chat template.
        template_fingerprint: A hash of its chat template's source.
        template_options: What its chat template is given, with the defaults filled in.
    """

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        dtype: str,
        network: Network,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        config: Any,
    ) -> None:
        self._architecture = architecture_of(config)
        self.name = name
        self.revision = checkpoint.revision
        self.dtype = dtype
        self.masked, self.layers = network.masked, network.layers
        self.opening = tokenizer.decode(tokenizer.opening)
        self._template = template
        self.template_options = template.options
        self.template_fingerprint = template.fingerprint
        self.has_template = template.exists
        self.checkpoint = checkpoint
        self.network = network
        self.tokenizer = tokenizer

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def tree_flatten(self) -> tuple[tuple[Any], "Model"]:
        """Gives the network as the one child, and the original model as static data."""
        return (self.network,), vars(self).get("_original", self)

    @classmethod
    def tree_unflatten(cls, original: "Model", children: tuple[Any]) -> "Model":
        """A copy of the `original` model with the network in `children`."""
        model = copy.copy(original)
        vars(model).update(_original=original, network=children[0])
        return model

    def with_network(self, network: Network) -> "Model":
        """A copy of the model with another network's weights.

        The copy keeps the original's fingerprint, so nothing that it computes may be cached.
        """
        return self.tree_unflatten(self, (network,))

    def tokenize(self, texts: Any, *, chat: bool = False) -> Batch:
        """Tokenizes texts for `forward`. Each follows the model's opening, without trailing spaces.

        With `chat`, each is a user's turn in the chat template. A list of messages is a chat.
        """
        texts = _list_texts(texts, "texts")
        if is_chat(texts):
            texts = [texts]
        for row, text in enumerate(texts):
            turns = as_messages(text, f"texts, row {row}") if is_list(text) else ()
            if turns or (chat and isinstance(text, str)):
                texts[row] = self.prompt(as_chat(turns, text)).text
        sequences = self.tokenizer.prompts(as_texts(texts, "texts"))
        tokens, mask = pad_rows(sequences, max(map(len, sequences)), left=False)
        after_opening = mask & (np.arange(mask.shape[1]) >= self.tokenizer.unedited)
        return Batch(tokens, mask, mask.sum(1, dtype=np.int32) - 1, after_opening)

    def token_id(self, word: str) -> int:
        """The id of a word that is one token, with its own spacing, such as " are"."""
        (tokens,) = self.tokenizer.answers(as_texts([word], "word"))
        if len(tokens) > 1:
            raise InputError(
                f"{word!r} is {len(tokens)} tokens in {self.name}; choose another word."
            )
        return tokens[0]

    def token_texts(self, tokens: Any) -> list[str]:
        """The text of each of some token ids, with its own spacing."""
        return self.tokenizer.decode_after_word(np.reshape(tokens, (-1, 1)).tolist())

    @in_float32
    def encode(
        self,
        texts: str | Sequence[str],
        *,
        layer: int | None = None,
        suffixes: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """The state that predicts the word after each text, of shape (n, d).

        Args:
            texts: The contexts. One that is longer than the window keeps its end, with a notice.
            layer: Gives the output of this block, from 0 and never normed, in place of the final
                state that the output embedding multiplies.
            suffixes: The text after each word, with its leading space. Only masked models read it.
            batch_size: The most texts in a batch, to save memory. It does not change the states.
        """
        texts = as_texts(texts, "texts")
        if suffixes is not None and len(suffixes := as_texts(suffixes, "suffixes")) != len(texts):
            raise InputError(f"There are {len(texts)} texts but {len(suffixes)} suffixes.")
        sequences, positions = self.tokenizer.contexts(texts, suffixes)
        size = None if batch_size is None else as_count(batch_size, "batch_size")
        place = Place.of(self.check_layer(layer))
        return self.states_at(sequences, [[position] for position in positions], place, size)

    @in_float32
    def head(self, concept: Concept, *, space: bool | None = None) -> Head:
        """The softmax layer over the whole vocabulary.

        Words of several tokens get no concept value, and a notice counts them. `space=False`
        takes the words as they stand at the start of a line or a reply.
        """
        if self.network.logit_cap is not None:
            raise InputError(
                f"The logits of {self.name} are capped, so they are not an affine map of its last "
                "state, which a Head assumes; `probe` and `trace` score it all the same."
            )
        return self.head_over(self.partition(concept, long_words=False, space=space))

    @in_float32
    def sample(
        self, key: jax.Array, count: int, *, max_tokens: int = 48, top_p: float = 1.0
    ) -> list[str]:
        """Texts from the model: ancestral samples, or nucleus samples if `top_p` is below 1."""
        samples = self.generate(key, [""] * as_count(count, "count"), max_tokens, top_p)
        return [self.tokenizer.decode(sample.tokens) for sample in samples]

    @property
    def fingerprint(self) -> str:
        """A hash of the model's files."""
        return self.checkpoint.fingerprint

    @property
    def unembed(self) -> Callable[[Any], jax.Array]:
        """The function from final states to logits, in a form that `jit` takes as an argument."""
        return jax.tree_util.Partial(unembed, self.network.output_layer, self.network.logit_cap)

    def logits_of(self, tokens: Tokens, states: np.ndarray) -> np.ndarray:
        """The logits of only these tokens, for each of some final states."""
        embeddings, bias = self.network.output_layer
        rows = np.array(tokens)
        return np.asarray(unembed((embeddings[rows], bias[rows]), self.network.logit_cap, states))

    def identity(self) -> ModelIdentity:
        """The facts that a result records about its model, such as its name and fingerprint."""
        identity: ModelIdentity = {
            "name": self.name,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "dtype": self.dtype,
            "model_type": self._architecture["model_type"],
            "layers": self._architecture["layers"],
            "opening": self.opening,
            "opening_length": len(self.tokenizer.opening),
        }
        if self.template_options:
            identity["template_options"] = dict(self.template_options)
        return identity

    def prompt(self, messages: Messages) -> Prompt:
        """Renders a chat in the model's template, up to the reply's next word."""
        if self.masked:
            raise InputError(f"{self.name} is a masked model, which takes no chat.")
        prompt = self._template.apply(messages)
        if prompt.space is None or not prompt.ending:
            return prompt
        return prompt._replace(space=self.tokenizer.space_after(prompt.ending, prompt.space))

    def check_layer(self, layer: Any) -> int | None:
        """Checks that `layer` is the number of a block, or None for the final state."""
        if layer is None:
            return None
        if (
            isinstance(layer, bool)
            or not isinstance(layer, int | np.integer)
            or not 0 <= layer < self.layers
        ):
            raise InputError(
                f"{self.name} has no layer {layer!r:.40}; choose 0 to {self.layers - 1}."
            )
        return int(layer)

    def check_layers(self, layers: Any) -> list[int]:
        """Checks that `layers` names one or more blocks, and returns them sorted and distinct."""
        asked: Any = list(map(self.check_layer, listed(layers)))
        if not asked or None in asked:
            raise InputError(
                f"layers is {layers!r:.40}; name a layer, one or more of 0 to {self.layers - 1}."
            )
        return sorted(set(asked))

    def partition(
        self, concept: Concept, long_words: bool = True, space: bool | None = None
    ) -> Partition:
        """Assigns the concept's values to this model's tokens.

        `long_words` keeps words of several tokens, except in a masked model, whose one mask cannot
        hold such a word.
        """
        size = len(self.network.output_layer[1])
        return partition(
            as_concept(concept),
            self.tokenizer,
            size,
            long_words and not self.masked,
            as_space(space),
        )

    def head_over(self, words: Partition) -> Head:
        """The softmax layer, before any cap, with the concept values of this partition."""
        embeddings, bias = self.network.output_layer
        return Head.from_arrays(embeddings, words.values, bias, lexemes=words.lexemes)

    def check_tokens(self, sequences: Sequence[Tokens]) -> None:
        """Refuses ids outside the vocabulary, which JAX would clamp without a word."""
        as_tokens(np.concatenate(sequences), self.network.vocabulary)

    @in_float32
    def states_at(
        self,
        sequences: Sequence[Tokens],
        reads: Sequence[Sequence[int]],
        place: Place = FINAL,
        size: int | None = None,
    ) -> np.ndarray:
        """The states at `place`, at positions `reads[i]` of each sequence i of token ids.

        The result has one row a position, sequence by sequence. `size` is the most sequences in a
        batch; None leaves that to the backend.
        """
        self.check_tokens(sequences)
        states = self.network.states(sequences, reads, size, place)
        if not np.isfinite(states).all():
            raise InputError(f"{self.name} gave NaN or infinite states; check its weights.")
        return states

    def generate(
        self,
        key: jax.Array,
        prompts: Sequence[str],
        max_tokens: int,
        top_p: float,
        steering: sampling.Steering | PersistentSteering | None = None,
    ) -> list[sampling.Sample]:
        """Samples a continuation of each prompt, and keeps the state that predicted each token."""
        if self.masked:
            raise InputError(
                f"{self.name} is a masked model, which cannot be sampled; probe it with --examples."
            )
        sequences = self.tokenizer.prompts(prompts)
        self.check_tokens(sequences)
        steps = as_count(max_tokens, "max_tokens")
        eos = self.tokenizer.eos
        return sampling.generate(as_key(key), self.network, sequences, eos, steps, top_p, steering)


def as_model(model: object) -> Model:
    """Refuses a model's name, or anything else, in place of the model."""
    if not isinstance(model, Model):
        raise InputError(f"Expected a model, not {model!r:.40}; use load_model.")
    return model
