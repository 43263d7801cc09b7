// Where a request's parts lie in its prompt. They are looked for in the finished text, so that finding
// them cannot change it. A part that is missed costs only a checkpoint, or a precise explanation.

import type { Vocabulary } from "../../engine/vocabulary.js";
import { escapeJson } from "../../json.js";
import type { Message, PromptPart } from "../types.js";

/** Each miss reads the rest of the prompt. */
const MOST_MISSES = 32;

/** A place in the text where a part starts, a chunk ends, or both. */
export interface Landmark {
  at: number;
  part?: PromptPart | undefined;
  chunk?: "stable" | "conversation" | undefined;
}

interface Parts {
  system: string;
  tools: { name: string; description: string }[];
  messages: Message[];
}

interface Place {
  start: number;
  end: number;
}

class Finder {
  #misses = 0;

  constructor(private readonly text: string) {}

  /** `wanted` as whole words, plain or as inside a JSON string, and not within `avoided`. */
  find(wanted: string, from: number, avoided?: Place): Place | undefined {
    if (!wanted || this.#misses > MOST_MISSES) return undefined;
    const place = this.#search(wanted, from, avoided) ?? this.#search(escapeJson(wanted), from, avoided);
    if (!place) this.#misses++;
    return place;
  }

  #search(wanted: string, from: number, avoided: Place | undefined): Place | undefined {
    const { text } = this;
    const splitsWord = (at: number): boolean => /^\w\w$/.test(text.slice(at - 1, at + 1));
    for (let start = text.indexOf(wanted, from); start >= 0; ) {
      const end = start + wanted.length;
      const isAvoided = avoided && start < avoided.end && end > avoided.start;
      if (!isAvoided && !splitsWord(start) && !splitsWord(end)) return { start, end };
      start = text.indexOf(wanted, end);
    }
    return undefined;
  }
}

function openingLandmarks(text: string, { system, tools }: Parts): Landmark[] {
  const finder = new Finder(text);
  const place = finder.find(system.trim(), 0);
  const landmarks: Landmark[] = [];
  let from = 0;
  for (const [index, { name, description }] of tools.entries()) {
    // Descriptions mention other tools' names, so a tool is known by its own description.
    const words = /^[\w ,.-]{8,80}\b/.exec(description)?.[0].trim();
    const found = finder.find(words ?? name, from, place);
    if (!found) continue;
    const nameAt = text.slice(from, found.end).lastIndexOf(name);
    landmarks.push({ at: nameAt < 0 ? found.start : from + nameAt, part: { part: "tool", index } });
    from = found.end;
  }
  if (!place) return landmarks;
  const own: Landmark = { at: place.start, part: { part: "system" } };
  const [firstTool] = landmarks;
  if (firstTool) (firstTool.at < own.at ? own : firstTool).chunk = "stable";
  return [...landmarks, own].sort((a, b) => a.at - b.at);
}

function messageLandmarks(
  text: string,
  from: number,
  messages: Message[],
  vocabulary: Vocabulary,
): Landmark[] {
  const finder = new Finder(text);
  const landmarks: Landmark[] = [];
  const first = messages.findIndex(({ role }) => role !== "system");
  let end = from;
  for (const [index, message] of messages.entries()) {
    const { role, content } = message;
    const wanted = content.trim() || (role === "assistant" && message.calls?.[0]?.name) || "";
    const found = index < first ? undefined : finder.find(wanted, end);
    if (!found) continue;
    // Tokens may merge across any other place, and a template's rewriting of a turn starts after this one.
    const markers = [...vocabulary.findReserved(text.slice(end, found.start))];
    const opener = role === "assistant" ? (markers[1] ?? markers[0]) : markers.at(-1);
    const at = opener ? end + opener.at : found.start;
    landmarks.push({ at, part: { part: "message", index, role }, chunk: landmarks[0] && "conversation" });
    end = found.end;
  }
  // What follows the last message's closer opens the reply, which the next prompt may spell otherwise.
  const [closer] = vocabulary.findReserved(text.slice(end));
  return [...landmarks, { at: closer ? end + closer.at + closer.text.length : end, chunk: "conversation" }];
}

/** In order. `stableText` is what the system text and the tools alone would make the prompt start with. */
export function outline(text: string, stableText: string, parts: Parts, vocabulary: Vocabulary): Landmark[] {
  let stable = 0;
  if (text.startsWith(stableText)) stable = stableText.length;
  else while (text[stable] === stableText[stable]) stable++;
  return [
    ...openingLandmarks(text.slice(0, stable), parts),
    { at: stable, chunk: "stable" },
    ...messageLandmarks(text, stable, parts.messages, vocabulary),
  ];
}
