const [LABELS, PLOT, ROW, TOP] = [290, 420, 34, 44];

/** An SVG of each workload's speed-up over the best peer and over the stock baseline. */
export function chart(bars) {
  const scale = PLOT / Math.max(...bars.flatMap(({ peer, stock }) => [peer, stock]));
  const height = TOP + ROW * bars.length + 8;
  const bar = (y, ratio, fill) =>
    `<rect x="${LABELS}" y="${y}" width="${(ratio * scale).toFixed(1)}" height="12" fill="${fill}"/>` +
    `<text x="${(LABELS + ratio * scale + 5).toFixed(1)}" y="${y + 10}" font-size="11">${ratio.toFixed(1)}x</text>`;
  const rows = bars.map(({ label, peer, stock }, i) => {
    const y = TOP + i * ROW;
    return `<text x="${LABELS - 8}" y="${y + 17}" text-anchor="end">${label}</text>${bar(y, peer, "#2f6fde")}${bar(y + 13, stock, "#a9b4c4")}`;
  });
  const parity = (LABELS + scale).toFixed(1);
  return `<svg xmlns="http://www.w3.org/2000/svg" width="${LABELS + PLOT + 50}" height="${height}" font-family="sans-serif" font-size="13" fill="#222">
<title>How many times faster llamaloop is</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="24" font-weight="bold">Times faster than</text>
<rect x="${LABELS}" y="14" width="12" height="12" fill="#2f6fde"/><text x="${LABELS + 18}" y="24">the best peer</text>
<rect x="${LABELS + 130}" y="14" width="12" height="12" fill="#a9b4c4"/><text x="${LABELS + 148}" y="24">stock llama.cpp in our engine</text>
${rows.join("\n")}
<line x1="${parity}" x2="${parity}" y1="${TOP - 6}" y2="${height - 8}" stroke="#222" stroke-dasharray="3"/>
</svg>
`;
}
