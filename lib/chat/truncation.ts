import { MOST_CHARACTERS_PER_TOKEN } from "./limits.js";
import { textsOfMessage } from "./prompt.js";
import type { ChatRequest, Message } from "./types.js";

const sizeOf = (message: Message): number =>
  textsOfMessage(message).reduce((sum, { length }) => sum + length, 1);

/**
 * Where a history may be cut: at a user's message, once for about a quarter of the context. A place depends
 * only on what precedes it, so a growing conversation keeps its cut, and its cache, for many turns.
 */
function cuts(messages: Message[], first: number, contextTokens: number): number[] {
  const total = messages.reduce((sum, message) => sum + sizeOf(message), 0);
  const lastQuestion = messages.findLastIndex(({ role }) => role === "user");
  const places: number[] = [];
  let [characters, next] = [0, 0];
  for (const [i, message] of messages.entries()) {
    const startsTurn = message.role === "user" && messages[i - 1]?.role !== "user";
    if (i === first || (i > first && ((startsTurn && characters >= next) || i === lastQuestion))) {
      next = characters + contextTokens;
      if (total - characters <= MOST_CHARACTERS_PER_TOKEN * contextTokens || i === lastQuestion)
        places.push(i);
    }
    characters += sizeOf(message);
  }
  return places;
}

/** The request without as few of its oldest turns as leave room for a reply; at most all but the last. */
export async function truncated(
  request: ChatRequest,
  contextTokens: number,
  countTokens: (request: ChatRequest) => Promise<number>,
): Promise<ChatRequest> {
  const { messages, maxTokens = Infinity } = request;
  const first = messages.findIndex(({ role }) => role !== "system");
  const places = cuts(messages, first, contextTokens);
  const from = (place = first): ChatRequest => ({
    ...request,
    messages: messages.toSpliced(first, place - first),
  });
  const room = contextTokens - Math.max(1, Math.min(maxTokens, contextTokens / 8));
  let [low, high] = [0, places.length - 1];
  // Most prompts fit as they are, so that is tried first.
  for (let middle = 0; low < high; middle = (low + high) >> 1) {
    if ((await countTokens(from(places[middle]))) <= room) high = middle;
    else low = middle + 1;
  }
  return from(places[low]);
}
