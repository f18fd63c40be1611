(() => {
  const TONES = { critical: "#c0262d", warning: "#a85d00", info: "#1a6fb0" };
  const RAMP = [[236, 243, 250], [125, 184, 216], [40, 110, 175], [20, 30, 85]];
  const ZERO = "#f2b134", BAD = "#c0262d";
  const show = (v) => (typeof v !== "number" ? v : v && (Math.abs(v) < 1e-3 || Math.abs(v) >= 1e6) ? v.toExponential(1) : +v.toPrecision(4));
  const stepAxis = { incrs: [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((p) => [1, 2, 5].map((m) => m * 10 ** p)), size: 30 };

  function add(parent, tag, className, text = "") {
    return Object.assign(parent.appendChild(document.createElement(tag)), { className, textContent: text });
  }

  function colour(share) {
    const at = Math.min(0.999, Math.max(0, share)) * (RAMP.length - 1), low = Math.floor(at);
    return `rgb(${RAMP[low].map((c, i) => Math.round(c + (RAMP[low + 1][i] - c) * (at - low)))})`;
  }

  function line(spec, readout) {
    const draw = ({ ctx, bbox, ...u }) => {
      const ratio = devicePixelRatio;
      ctx.save();
      ctx.font = `${12 * ratio}px system-ui`;
      ctx.fillStyle = BAD;
      spec.y.forEach((y, i) => y === null && ctx.fillRect(u.valToPos(spec.x[i], "x", true) - ratio, bbox.top + bbox.height - 5 * ratio, 3 * ratio, 5 * ratio));
      spec.marks.forEach((mark, i) => {
        const x = Math.max(bbox.left, u.valToPos(mark.step, "x", true)), right = x > bbox.left + bbox.width / 2;
        ctx.fillStyle = TONES[mark.severity];
        ctx.fillRect(x, bbox.top, 2 * ratio, bbox.height);
        ctx.textAlign = right ? "right" : "left";
        ctx.fillText(mark.label, x + (right ? -5 : 7) * ratio, bbox.top + (8 + 15 * (i % 8)) * ratio);
      });
      ctx.restore();
    };
    const point = (u) => {
      const i = u.cursor.idx;
      readout.textContent = i == null ? "" : `step ${spec.x[i]}: ${show(spec.y[i] ?? "NaN or infinite")}`;
    };
    const whole = (u, low, high) => [low, high >= spec.x.at(-1) ? Math.max(high, spec.end ?? 0, low + 1) : high];
    const flat = spec.y.every((y) => !y);
    const options = {
      height: 200,
      scales: { x: { time: false, range: whole }, y: flat ? { range: [-0.1, 1] } : { distr: spec.log ? 3 : 1 } },
      axes: [stepAxis, { size: 62, values: (u, ticks) => ticks.map((t) => (t == null ? "" : show(t))) }],
      series: [{}, { stroke: "#286eaf", width: 1.5 }],
      hooks: { draw: [draw], setCursor: [point] },
    };
    return [options, [spec.x, spec.y]];
  }

  function heatMap(spec, readout) {
    const { rows, cells, x, log } = spec;
    const numbers = cells.flat().filter((v) => typeof v === "number" && v > 0).sort((a, b) => a - b);
    const low = log ? numbers[0] ?? 1 : 0, high = log ? numbers.at(-1) ?? 1 : 1;
    const share = (v) => (log ? Math.log(v / low) / (Math.log(high / low) || 1) : v);
    const draw = ({ ctx, bbox, ...u }) => {
      const height = bbox.height / rows.length, edge = (i) => Math.max(bbox.left, Math.min(bbox.left + bbox.width, u.valToPos(i - 0.5, "x", true)));
      cells.forEach((row, r) => row.forEach((v, i) => {
        if (v === null) return;
        ctx.fillStyle = v === "NaN" ? BAD : v === 0 && log ? ZERO : colour(share(v));
        ctx.fillRect(edge(i), bbox.top + r * height, Math.ceil(edge(i + 1) - edge(i)), height - 1);
      }));
    };
    const key = add(readout.parentNode, "p", "quiet", `${show(low)}`);
    add(key, "span", "ramp").style.background = `linear-gradient(to right, ${RAMP.map((c) => `rgb(${c})`)})`;
    key.append(`${show(high)}. ${log ? "Yellow is exactly zero, red" : "Red"} is NaN or infinite, blank is not observed. Each column is a sampled step.`);
    const point = (u) => {
      const i = u.cursor.idx, r = Math.floor(u.posToVal(u.cursor.top, "y"));
      readout.textContent = i == null || !rows[r] ? "" : `${rows[r]}, step ${x[i]}: ${show(cells[r][i] ?? "not observed")}`;
    };
    const label = (name) => (name.length > 38 ? `...${name.slice(-35)}` : name);
    const options = {
      height: 48 + rows.length * 15,
      cursor: { drag: { x: false }, points: { show: false } },
      scales: { x: { time: false, range: [-0.5, x.length - 0.5] }, y: { range: [0, rows.length], dir: -1 } },
      axes: [
        { ...stepAxis, grid: { show: false }, values: (u, ticks) => ticks.map((t) => x[t] ?? "") },
        { size: 20 + 6.3 * Math.max(...rows.map((name) => label(name).length)), font: "11px system-ui", grid: { show: false },
          splits: () => rows.map((_, r) => r + 0.5), values: () => rows.map(label) },
      ],
      series: [{}, { paths: () => null, points: { show: false } }],
      hooks: { draw: [draw], setCursor: [point] },
    };
    return [options, [x.map((_, i) => i), x.map(() => 0)]];
  }

  const specs = JSON.parse(document.getElementById("charts").textContent);
  for (const figure of document.querySelectorAll("figure")) {
    const spec = specs[figure.dataset.chart], holder = add(figure, "div", "");
    const [options, data] = (spec.cells ? heatMap : line)(spec, add(figure, "p", "quiet readout"));
    const plot = new uPlot({ ...options, width: figure.clientWidth || 600, legend: { show: false } }, data, holder);
    new ResizeObserver(() => plot.setSize({ width: figure.clientWidth || 600, height: options.height })).observe(figure);
  }
})();
