import { LRUCache } from "lru-cache";
import { randomId } from "../../chat/assembler.js";
import type { Message } from "../../chat/types.js";
import type { Frame } from "../protocol.js";

const MOST_RESPONSES = 10_000;
const MOST_CHARACTERS = 128 << 20;
const LIFETIME_MS = 24 * 3600_000;

export interface StoredResponse {
  id: string;
  /** The response as it stands now. */
  snapshot(): Frame & { output: Frame[] };
  /** Its own input, each item with an id. */
  input: Frame[];
  /** All input so far, without instructions. */
  history: Message[];
  /** Of its whole chain, which it keeps alive. */
  characters: number;
  isRunning: boolean;
}

/** Recent responses, in memory. One API key never sees another's. */
export class ResponseStore {
  readonly #responses = new LRUCache<string, StoredResponse>({
    max: MOST_RESPONSES,
    maxSize: MOST_CHARACTERS,
    ttl: LIFETIME_MS,
    sizeCalculation: ({ characters }) => characters + 1024,
  });

  /** With a `replica` in each id, a load balancer can send a continuation back here. */
  constructor(private readonly replica?: string) {}

  newId(): string {
    return randomId(this.replica ? `resp_${this.replica}_` : "resp_");
  }

  get(scope: string, id: string): StoredResponse | undefined {
    return this.#responses.get(`${scope} ${id}`);
  }

  /** Also after it has grown, so that its size is counted again. */
  set(scope: string, response: StoredResponse): void {
    this.delete(scope, response.id);
    this.#responses.set(`${scope} ${response.id}`, response);
  }

  delete(scope: string, id: string): boolean {
    return this.#responses.delete(`${scope} ${id}`);
  }
}

/** An item's id names its response, so that a reference to it can be resolved. */
export function itemId(prefix: string, responseId: string, position: number | string): string {
  return `${prefix}_${responseId.slice("resp_".length)}_${position}`;
}

export function responseIdOf(item: string): string {
  return `resp_${item.split("_").slice(1, -1).join("_")}`;
}
