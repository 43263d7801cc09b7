const LEVELS = ["minimal", "low", "medium", "high", "xhigh", "max"];
const USUAL = ["low", "medium", "high"];

/** The levels of `reasoning_effort` that a template takes. Some raise on any other. */
export function effortLevels(source: string): string[] {
  const named = LEVELS.filter((level) => new RegExp(`["']${level}["']`).test(source));
  // A single one is its default, and it prints whichever it is given.
  return named.length > 1 ? named : [...new Set([...USUAL, ...named])];
}

/** The closest of `levels`; of two, the higher. A word that is no level is the template's own affair. */
export function nearestEffort(effort: string, levels: string[]): string {
  const rank = LEVELS.indexOf(effort);
  const distance = (level: string): number => Math.abs(LEVELS.indexOf(level) - rank - 0.1);
  return rank < 0
    ? effort
    : levels.reduce((best, level) => (distance(level) < distance(best) ? level : best));
}
