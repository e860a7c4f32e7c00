"""Days of use in a few minutes: a stock llama-server and others with the plugin, side by side.

All have their default flags, but for a folder to save slots in and any `flags`. Each request goes
to all of them, and a grammar dictates its answer, so they always hold the same texts.
"""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llama_cpp_plugin.server import Server
from llama_cpp_plugin.twins import assert_only_serves

CHATS = 5
OPENING = 330  # Tokens of a chat that are never edited, and so go through every save.
LONGEST = 640
LIKELIEST = 40


def divergence(stock, ours):
    """The mean KL of two replies, with every token that either does not list taken as one."""
    losses = []
    steps = (reply["completion_probabilities"] for reply in (stock, ours))
    for pair in zip(*steps, strict=True):
        first, second = ({e["id"]: e["logprob"] for e in step["top_logprobs"]} for step in pair)
        p, q = np.exp([[one[id] for id in first if id in second] for one in (first, second)])
        p, q = (np.append(one, max(1 - one.sum(), 1e-6)) for one in (p, q))
        p, q = p / p.sum(), q / q.sum()
        losses.append(np.sum(p * np.log(p / q)))
    return np.mean(losses)


class Soak:
    """`periods` gets a record for each life of the servers: lists by figure and format."""

    def __init__(
        self, model, text, formats, folder, store=None, flags=(), windowed=False, server=Server
    ):
        """In a `windowed` model, stock too reads some texts again. Its saved states lack what the
        window has passed, so answers would depend on which request wins a race. They go in turn.
        """
        self.store, self.flags, self.windowed, self.server = store, flags, windowed, server
        self.model, self.formats, self.folder = model, [None, *formats], folder
        self.rng = np.random.default_rng(0)
        self.servers, self.periods, self.requests = {}, [], 0
        self.start()
        self.text = self.servers[None].call("/tokenize", {"content": text})["tokens"]
        self.chats = [self.passage(OPENING) for _ in range(CHATS)]

    def start(self):
        self.periods.append(defaultdict(list))
        for format in self.formats:
            slots = self.folder / (format or "stock")
            slots.mkdir(exist_ok=True)
            options = ["--slot-save-path", slots, *self.flags]
            self.servers[format] = self.server(self.model, options, format, self.store)
        for server in self.servers.values():
            server.wait_until(server.healthy)

    def stop(self):
        for server in self.servers.values():
            server.stop()

    def passage(self, count):
        start = self.rng.integers(len(self.text) - count)
        return self.text[start : start + count]

    def request(self, prompt, answer, **options):
        grammar = "root ::= " + " ".join(f"<[{token}]>" for token in answer)
        forced = {"grammar": grammar, "n_predict": len(answer), "temperature": 0}
        return {"prompt": prompt, "n_probs": LIKELIEST} | forced | options

    def send(self, *requests):
        """At once. Returns how many tokens of the first each server took from its cache."""
        record, replies = self.periods[-1], {}
        for format, server in self.servers.items():
            start = time.perf_counter()
            with ThreadPoolExecutor(1 if self.windowed else len(requests)) as pool:
                replies[format] = list(
                    pool.map(server.call, ["/completion"] * len(requests), requests)
                )
            record["seconds", format].append(time.perf_counter() - start)
            record["resident", format].append(server.resident_bytes())
            record["kl", format] += map(divergence, replies[None], replies[format])
        self.requests += len(requests)
        return [each[0]["timings"]["cache_n"] for each in replies.values()]

    def reuse(self, request, tokens):
        stock, *ours = self.send(request)
        assert stock >= tokens or self.windowed
        assert min(ours) >= min(stock, tokens)

    def turn(self, chat, **options):
        history = self.chats[chat]
        if len(history) > LONGEST or self.rng.integers(6) == 0:  # An edit.
            history = history[: self.rng.integers(OPENING, len(history) + 1)]
        more = self.passage(self.rng.integers(10, 45))
        self.chats[chat] = history + more
        return self.request(history + more[:-4], more[-4:], **options)

    def take_turns(self):
        chats = self.rng.permutation(CHATS)[: self.rng.choice([1, 1, 1, 2, 3])]
        self.send(*map(self.turn, chats))

    def cancel(self):
        request = self.request(self.chats[self.rng.integers(CHATS)], self.passage(40))
        for server in self.servers.values():
            server.hang_up(request, 2)
            server.wait_until(server.idle)
        self.requests += 1

    def shift(self):
        """The middle of a prompt is cut out, and the server moves the rest down."""
        head, middle, tail = (self.passage(count) for count in (10, 20, 190))
        self.send(self.request(head + middle + tail[:-4], tail[-4:], id_slot=3))
        again = self.request(head + tail, self.passage(4), id_slot=3, n_cache_reuse=16)
        self.reuse(again, 190)

    def on_slot(self, action, slot, chat):
        for server in self.servers.values():
            server.call(f"/slots/{slot}?action={action}", {"filename": f"chat-{chat}"})

    def save(self, chat):
        self.send(self.turn(chat, id_slot=chat % 4))
        self.on_slot("save", chat % 4, chat)

    def restore(self, chat):
        slot = int(self.rng.integers(4))
        self.on_slot("restore", slot, chat)
        self.reuse(self.turn(chat, id_slot=slot), OPENING)

    def live(self, requests):
        """Until so many requests have been sent in all."""
        while self.requests < requests:
            roll, chat = self.rng.integers(40), int(self.rng.integers(CHATS))
            if roll == 0:
                self.shift()
            elif roll < 4:
                self.cancel()
            elif roll < 8:
                self.save(chat)
                self.restore(chat)
            else:
                self.take_turns()
        for format in self.formats[1:]:
            assert_only_serves(
                [x for x in self.servers[format].plugin_lines() if " reused " not in x]
            )

    def restart(self):
        for chat in range(CHATS):
            self.save(chat)
        self.stop()
        self.start()
        for chat in range(CHATS):
            self.restore(chat)

    def run(self, requests, restarts):
        try:
            for life in range(restarts + 1):
                if life:
                    self.restart()
                self.live(requests * (life + 1) // (restarts + 1))
        finally:
            self.stop()
