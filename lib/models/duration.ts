const UNIT_MS: Record<string, number> = {
  ns: 1e-6,
  us: 1e-3,
  µs: 1e-3,
  ms: 1,
  s: 1000,
  m: 60_000,
  h: 3_600_000,
};

/** Seconds, or a duration such as "1h30m", in milliseconds. Negative means for ever; NaN, neither form. */
export function parseDuration(text: string): number {
  const [, sign, body = ""] = /^([+-]?)(.*)$/s.exec(text.trim()) ?? [];
  let ms = 0;
  const rest = (/[\d.]$/.test(body) && !/[a-zµ]/.test(body) ? `${body}s` : body).replace(
    /([\d.]+)(ns|us|µs|ms|s|m|h)/g,
    (_, count, unit) => {
      ms += Number(count) * (UNIT_MS[unit] ?? Number.NaN);
      return "";
    },
  );
  if (rest || !body) return Number.NaN;
  return sign === "-" && ms > 0 ? Infinity : ms;
}
