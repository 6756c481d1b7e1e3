"""A synthetic text-to-SQL task over random schemas, with one right answer to each question."""

# ruff: noqa: SIM905
import random

import tokenizers

from specdec.contracts import ModelInfo
from specdec.text.tokenizer import Tokenizer
from specdec.training import Pair

TABLES = """singer concert student course flight airport player team book author shop order_line
doctor patient ship port movie studio museum visitor car maker farm crop""".split()
NUMBERS = """age year price rank score height weight salary budget size speed length rating
capacity distance cost""".split()
TEXTS = """name city country title color genre status owner region brand language category
grade label theme code""".split()
WORDS = """red blue green rock jazz open closed north south east west gold silver small large
paris oslo lima tokyo cairo""".split()
KEYS = ("id", "uid", "ref", "key", "serial", "tag")
LIMITS = [str(n) for n in range(1, 11)]
AMOUNTS = [str(n) for n in range(15, 101, 5)]
COMPARISONS = {
    "over": ">",
    "above": ">",
    "under": "<",
    "below": "<",
    "minimum": ">=",
    "maximum": "<=",
}
AGGREGATES = {"average": "AVG", "total": "SUM", "highest": "MAX", "lowest": "MIN"}
DIRECTIONS = {"ascending": "ASC", "rising": "ASC", "descending": "DESC", "falling": "DESC"}
VERBS = ("show", "list", "find", "give")
_SYNTAX = """( ) , . ; * ? = != of each with a and or where is not per count distinct by top
SELECT DISTINCT COUNT FROM AS T1 T2 JOIN ON WHERE AND OR GROUP ORDER BY LIMIT""".split()


def model_info() -> ModelInfo:
    """A tokenizer with one token for each word. Its chat template ends a prompt with <sql>."""
    special = ["<unk>", "<sql>", "<end>"]
    maps = (COMPARISONS, AGGREGATES, DIRECTIONS)
    words = [*special, *_SYNTAX, *VERBS, *TABLES, *NUMBERS, *TEXTS, *KEYS, *LIMITS, *AMOUNTS]
    words += WORDS + [f"'{word}'" for word in WORDS]
    words += [word for mapping in maps for pair in mapping.items() for word in pair]
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys(words))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    template = {"default": "{{ messages[-1].content }} <sql>"}
    tokenizer = Tokenizer(backend, template, {"unk_token": "<unk>", "eos_token": "<end>"})
    return ModelInfo("synthetic SQL", tokenizer, (vocabulary["<end>"],))


def splits(*sizes: int) -> list[list[Pair]]:
    """Sets of questions. Each question has a schema of its own, which is its group."""
    taken: set[str] = set()
    sets = []
    for seed, size in enumerate(sizes):
        rng, found = random.Random(seed), {}
        while len(found) < size:
            if (pair := _Question(rng).pair()).group not in taken:
                found[pair.group] = pair
        taken.update(found)
        sets.append(list(found.values()))
    return sets


class _Question:
    """Writes a question and its SQL side by side.

    A join lists columns of one table, and filters and aggregates those of the other. Only the
    schema names the key that they share.
    """

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.key = rng, rng.choice(KEYS)
        numbers, texts, self.schema = rng.sample(NUMBERS, 4), rng.sample(TEXTS, 4), {}
        for i, table in enumerate(rng.sample(TABLES, 2)):
            more = rng.sample([numbers[i + 2], texts[i + 2]], rng.randint(0, 2))
            self.schema[table] = rng.sample([numbers[i], texts[i], *more], 2 + len(more))
        self.listed, other = rng.sample(list(self.schema), 2)
        self.joins = rng.random() < 0.6
        self.filtered = other if self.joins else self.listed

    def pair(self) -> Pair:
        rng = self.rng
        grouping = self.column(self.listed, TEXTS) if rng.random() < 0.25 else None
        parts = [self.select(grouping), self.source()]
        if rng.random() < 0.8:
            parts.append(self.where())
        if grouping:
            parts.append((f"per {grouping}", f"GROUP BY {self.sql(grouping)}"))
        elif rng.random() < 0.5:
            parts.append(self.order())
        question, sql = (" ".join(side) for side in zip(*parts, strict=True))
        schema = " ".join(
            f"{table} ( {self.key} {' '.join(columns)} )" for table, columns in self.schema.items()
        )
        return Pair(f"{schema} {question} ?", f"{sql} ;", schema)

    def column(self, table: str, kind: list[str]) -> str:
        return self.rng.choice([name for name in self.schema[table] if name in kind])

    def sql(self, column: str) -> str:
        return f"T{2 - (column in self.schema[self.listed])} . {column}" if self.joins else column

    def select(self, grouping: str | None) -> tuple[str, str]:
        rng, verb, own = self.rng, self.rng.choice(VERBS), self.schema[self.listed]
        if grouping:
            word, column = rng.choice(list(AGGREGATES)), self.column(self.filtered, NUMBERS)
            asked, sql = f"{word} {column}", f"{AGGREGATES[word]} ( {self.sql(column)} )"
            if rng.random() < 0.3:
                asked, sql = "count", "COUNT ( * )"
            return f"{verb} {grouping} and {asked}", f"SELECT {self.sql(grouping)} , {sql}"
        columns = rng.sample(own, rng.randint(1, min(3, len(own))))
        distinct = "distinct " * (rng.random() < 0.15)
        listed = " , ".join(map(self.sql, columns))
        return f"{verb} {distinct}{' and '.join(columns)}", f"SELECT {distinct.upper()}{listed}"

    def source(self) -> tuple[str, str]:
        if not self.joins:
            return f"of each {self.listed}", f"FROM {self.listed}"
        first, second, key = self.listed, self.filtered, self.key
        return (
            f"of each {first} with a {second}",
            f"FROM {first} AS T1 JOIN {second} AS T2 ON T1 . {key} = T2 . {key}",
        )

    def where(self) -> tuple[str, str]:
        kinds = self.rng.sample([NUMBERS, TEXTS], self.rng.randint(1, 2))
        conditions = [self.condition(self.column(self.filtered, kind)) for kind in kinds]
        asked, sql = zip(*conditions, strict=True)
        link = self.rng.choice((" and ", " or "))
        return f"where {link.join(asked)}", f"WHERE {link.upper().join(sql)}"

    def condition(self, column: str) -> tuple[str, str]:
        rng = self.rng
        if column in NUMBERS:
            word, amount = rng.choice(list(COMPARISONS)), rng.choice(AMOUNTS)
            return f"{column} {word} {amount}", f"{self.sql(column)} {COMPARISONS[word]} {amount}"
        (word, sign), value = rng.choice((("is", "="), ("not", "!="))), rng.choice(WORDS)
        return f"{column} {word} {value}", f"{self.sql(column)} {sign} '{value}'"

    def order(self) -> tuple[str, str]:
        column, word = self.rng.choice(self.schema[self.listed]), self.rng.choice(list(DIRECTIONS))
        asked, sql = f"by {column} {word}", f"ORDER BY {self.sql(column)} {DIRECTIONS[word]}"
        if self.rng.random() < 0.5:
            limit = self.rng.choice(LIMITS)
            return f"{asked} top {limit}", f"{sql} LIMIT {limit}"
        return asked, sql
