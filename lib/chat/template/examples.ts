// A model that was never trained on results answers each one with another call, until it has seen loops end.
// The wording and the order were chosen with `llamaloop eval`, and small changes move its scores.

import { type Turn, userTurn } from "../history.js";

type Call = [name: string, key: string, value: string, result: string];

/** Each step is the calls of one reply. */
function exchange(question: string, steps: Call[][], answer: string): Turn[] {
  const reply = (content: string, calls: Call[]): Turn => ({
    role: "assistant",
    content,
    reasoning: "",
    calls: calls.map(([name, key, value, result]) => ({
      id: "call00000",
      name,
      arguments: new Map([[key, value]]),
      result,
    })),
  });
  return [userTurn(question), ...steps.map((calls) => reply("", calls)), reply(answer, [])];
}

const tower = (...results: string[]): Turn[] =>
  exchange(
    "How tall is the North Tower?",
    results.map((result) => [["tower_height", "tower", "North Tower", result]]),
    "The North Tower is 86 metres tall.",
  );

export const EXAMPLES_NOTE = "The first exchanges below are only examples, with other functions.";

/** No call, a retry, one call, two at once, the tools that are really offered, and a chain. */
export function exampleTurns(toolNames: string[]): Turn[] {
  return [
    ...exchange("What colour is a ripe banana?", [], "A ripe banana is yellow."),
    ...tower("Error: timed out. Try again.", '{"metres": 86}'),
    ...tower('{"metres": 86}'),
    ...exchange(
      "How long are the Elm River and the Ash River?",
      [
        [
          ["measure_river", "river", "Elm River", "140 km"],
          ["measure_river", "river", "Ash River", "95 km"],
        ],
      ],
      "The Elm River is 140 km long, and the Ash River is 95 km long.",
    ),
    ...exchange("Which functions do you have from here on?", [], `I have ${toolNames.join(", ")}.`),
    ...exchange(
      "Find the author of Salt Roads, then tell me when they were born.",
      [
        [["find_author", "book", "Salt Roads", '{"author_id": "K41"}']],
        [["author_details", "author_id", "K41", '{"born": 1962}']],
      ],
      "The author of Salt Roads was born in 1962.",
    ),
  ];
}
