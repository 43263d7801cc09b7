/** Carries items from a callback to one `for await` loop. */
export class Queue<T> implements AsyncIterable<T> {
  #items: T[] = [];
  #ending: { error?: unknown } | undefined;
  #wake: (() => void) | undefined;

  push(item: T): void {
    if (this.#ending) return;
    this.#items.push(item);
    this.#wake?.();
  }

  /** Items that are already queued are still delivered. */
  end(error?: unknown): void {
    this.#ending ??= { error };
    this.#wake?.();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T> {
    while (this.#items.length > 0 || !this.#ending) {
      if (this.#items.length === 0) await new Promise<void>((resolve) => (this.#wake = resolve));
      for (const item of this.#items.splice(0)) yield item;
    }
    if (this.#ending.error !== undefined) throw this.#ending.error;
  }
}
