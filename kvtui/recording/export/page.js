"use strict";
// Text from the recording only ever becomes text nodes. page.py makes the data.

const LEVELS = 64, UNKNOWN = 255;
const $ = (id) => document.getElementById(id);
// `head` is held, and the sources follow it. `pointed` is only under the mouse, or where Tab arrived.
const state = { token: 0, held: false, metric: "top", head: null, pointed: null, traced: null };
const spans = []; // of each token: Markdown may split one
const pieces = new Map(); // a position's text
let data, planes, ramp;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
function styled(made, properties) {
  for (const [name, value] of Object.entries(properties)) made.style.setProperty(name, value);
  return made;
}
const number = (value) => value.toLocaleString("en");
const percent = (share) => share === null ? "—" : share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const visible = (text) => text.replace(/^ +| +$/g, (gap) => "␣".repeat(gap.length)).replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";
const bar = (share) => styled(element("span", "bar"), { "--share": `${100 * share}%` });
const details = (...parts) => parts.filter(Boolean).map((part) => element("bdi", "", part));
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const colour = (share) => ramp[Math.round(share * (LEVELS - 1))];
const weightOf = (code) => code === 0 || code === UNKNOWN ? 0 : 1000 ** ((code - 1) / (LEVELS - 2) - 1);
const headName = (head) => `layer ${data.layers[Math.floor(head / data.heads)]}, head ${head % data.heads}`;
const button = (label, properties) => Object.assign(element("button", "", label), { type: "button", ...properties });

function place(index) {
  const [file, line] = data.places[index];
  return element("span", "place", Object.assign(element("span", "file", element("bdi", "", file)), { title: file }), element("span", "line", line));
}

function row(plane, token) {
  const size = plane === "where" ? data.bins : data.layers.length * data.heads;
  return token.row === null ? null : planes[plane].subarray(token.row * size, (token.row + 1) * size);
}

/** For each head, its picks that have 2% of its attention, strongest first. */
function picksOf(token) {
  let at = token.picks;
  return Array.from(row("count", token) ?? [], (count) => Array.from({ length: count }, () => {
    const named = planes.pick0[at] | planes.pick1[at] << 8 | planes.pick2[at] << 16;
    const [position, place, before, after] = data.named.map((column) => column[named]);
    return { position, place, start: position - before, stop: position + after, weight: 2 ** (-planes.weight[at++] / data.codesPerHalving) };
  }));
}

/** One head's picks, joined by line, in the form of a token's sources. */
function sourcesOf(picks) {
  const lines = [];
  for (const pick of picks.toSorted((a, b) => a.position - b.position)) {
    if (lines.at(-1)?.at(-1).place === pick.place && pick.start <= lines.at(-1).at(-1).stop) lines.at(-1).push(pick);
    else lines.push([pick]);
  }
  return lines.map((own) => {
    const { place, start } = own[0], most = Math.max(...own.map((pick) => pick.weight));
    const weights = Array(own.at(-1).stop - start).fill(0);
    for (const pick of own) weights[pick.position - start] = Math.ceil(100 * (pick.weight / most));
    return [place, Math.min(1, own.reduce((sum, pick) => sum + pick.weight, 0)), start, weights];
  }).sort((a, b) => b[1] - a[1]);
}

/** The heads that read the token's strongest source, each with the share of its attention that went there. */
function readersOf(token) {
  const share = (picks) => picks.reduce((sum, pick) => sum + (pick.place === token.sources[0]?.[0]) * pick.weight, 0);
  return picksOf(token).map((picks, head) => [head, Math.min(1, share(picks))]).filter((each) => each[1]).sort((a, b) => b[1] - a[1]);
}

function topCodes(token) {
  const codes = token.row === null ? null : new Uint8Array(data.layers.length * data.heads);
  for (const [head, share] of readersOf(token)) codes[head] = Math.max(1, Math.round(share * (LEVELS - 1)));
  return codes;
}

/** A canvas, cleared and sharp at its size on the screen. */
function surface(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
  Object.assign(canvas, { width, height });
  return [canvas.getContext("2d"), width, height];
}

function cellAt(event, columns, rows) {
  const box = event.currentTarget.getBoundingClientRect();
  const cell = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  return [cell((event.clientX - box.left) / box.width, columns), cell((event.clientY - box.top) / box.height, rows)];
}

function legend(target, scale, top) {
  target.replaceChildren(scale.labels[0], element("i", ""), scale.labels[top] + (scale.log ? ", log scale" : ""));
}

function showSources() {
  const token = data.tokens[state.token], all = state.head === null;
  const sources = all ? token.sources : sourcesOf(picksOf(token)[state.head] ?? []);
  const rows = sources.map(([where, share, start, weights]) => {
    const strength = 0.3 + 0.6 * Math.sqrt(share / sources[0][1]);
    const marked = weights.map((weight, at) => weight
      ? styled(element("mark", weight === 100 ? "peak" : "", pieces.get(start + at)), { "--weight": Math.sqrt(weight / 100) * strength })
      : pieces.get(start + at));
    return element("li", "source", element("span", "share", percent(share)), bar(share), place(where), element("code", "passage", ...marked));
  });
  const none = all || token.row === null ? "What was read here was not recorded." : "This head gave no token of the text 2% of its attention.";
  $("sources").replaceChildren(...(rows.length ? rows : [element("li", "muted", none)]));
  $("sources-of").textContent = all ? "the lines read most for this token" : `of ${headName(state.head)}`;
  $("release").hidden = all;
  // The strongest source must be in view, so a long one loses what comes before its strongest token.
  const list = $("sources"), peak = list.querySelector("li:first-child .peak");
  list.scrollTop = 0;
  const passage = peak?.parentNode;
  for (let cut = 0; peak && peak.getBoundingClientRect().bottom > list.getBoundingClientRect().bottom && passage.childNodes[cut] !== peak; cut = 1) {
    passage.childNodes[cut].replaceWith(...(cut ? [] : ["…"]));
  }
}

function showAlternatives(token) {
  const taken = token.alternatives.findIndex(([, probability]) => probability === token.probability);
  $("alternatives").replaceChildren(...token.alternatives.map(([text, probability], at) => element(
    "li", at === taken ? "taken" : "",
    element("code", "", visible(text)), element("span", "share", percent(probability)), bar(probability),
  )));
}

function describeHead(token, scale, codes) {
  const head = state.pointed ?? state.head;
  if (!codes || codes.every((code) => code === UNKNOWN)) return ["Not measured for this token."];
  if (head === null) return ["Choose a square, and the sources show what that head alone read."];
  const value = codes[head] === UNKNOWN ? "not measured" : `about ${scale.labels[codes[head]]}`, [pick] = picksOf(token)[head];
  const start = `L${headName(head).slice(1)}. ` + (state.metric === "top" ? "" : `${scale.title}: ${value}. `);
  if (!pick) return [start, "No token of the text has 2% of its attention."];
  return [start, `It gave ${percent(pick.weight)} to “${visible(pieces.get(pick.position))}” in `, place(pick.place)];
}

function showReaders(token) {
  const named = readersOf(token).slice(0, 3).map(([head, share]) => button(`${headName(head)}: ${percent(share)}`, {
    value: head, onclick: () => { holdHead(head === state.head ? null : head); $("panes").scrollTop = 0; },
  }));
  $("readers").replaceChildren(...(named.length ? ["Read the top source:", ...named] : []));
}

function showHeads() {
  const token = data.tokens[state.token], scale = data.scales[state.metric], codes = state.metric === "top" ? topCodes(token) : row(state.metric, token);
  const [context, width, height] = surface($("heads")), blank = themed("--line");
  const across = width / data.layers.length, down = height / data.heads, gap = Math.min(across, down) > 5 ? Math.round(devicePixelRatio) : 0;
  const box = (at) => {
    const [x, y] = [Math.floor(at / data.heads), at % data.heads], [left, top] = [Math.round(x * across), Math.round(y * down)];
    return [left, top, Math.round((x + 1) * across) - left - gap, Math.round((y + 1) * down) - top - gap];
  };
  for (let at = 0; at < data.layers.length * data.heads; at++) {
    const [left, top, wide, high] = box(at), known = codes && codes[at] !== UNKNOWN;
    context.fillStyle = known ? `rgb(${colour(codes[at] / scale.top)})` : blank;
    if (known) context.fillRect(left, top, wide, high);
    else context.fillRect(left + wide / 3, top + high / 2, wide / 3, 1); // a dash: not measured is not 0
  }
  for (const [head, width] of [[state.pointed, 1], [state.head, 2.5]]) {
    Object.assign(context, { strokeStyle: themed("--cursor"), lineWidth: width * devicePixelRatio });
    if (head !== null) context.strokeRect(...box(head));
  }
  legend($("heads-legend"), scale, scale.top);
  $("meaning").textContent = scale.meaning;
  $("head").replaceChildren(...describeHead(token, scale, codes));
  for (const each of $("readers").children) each.setAttribute("aria-pressed", Number(each.value) === state.head);
}

/** One pixel for each bin. Steps that share a row keep their maximum, so that no needle is lost. */
function drawTrace(turn) {
  const canvas = $("trace"), rows = Math.max(1, Math.min(turn.count, canvas.clientHeight)), codes = new Uint8Array(rows * data.bins);
  for (let step = 0; step < turn.count; step++) {
    const first = Math.floor(step * rows / turn.count) * data.bins;
    row("where", data.tokens[turn.first + step])?.forEach((code, bin) => { codes[first + bin] = Math.max(codes[first + bin], code); });
  }
  const image = new ImageData(data.bins, rows);
  codes.forEach((code, at) => image.data.set([...ramp[code], 255], 4 * at));
  Object.assign(canvas, { width: data.bins, height: rows }).getContext("2d").putImageData(image, 0, 0);
  state.traced = turn;
  labelContext(turn);
}

/** The parts of an answer's context: the text's files, and then any earlier turns. Each is a name and a start. */
const partsOf = (turn) => [...data.files, ...turn.spans];

function labelContext(turn) {
  const parts = partsOf(turn);
  $("files").replaceChildren();
  parts.forEach(([name, start], at) => {
    const share = ((parts[at + 1]?.[1] ?? turn.context) - start) / turn.context;
    const label = Object.assign(element("bdi", "", share > 0.05 ? name : ""), { title: name });
    if (share > 0.004) $("files").append(styled(label, { left: `${100 * start / turn.context}%`, width: `${100 * share}%` }));
  });
  showContextLength(turn);
}

function showContextLength(turn) {
  $("position").textContent = `${turn.spans.length ? "The text and earlier turns" : "The whole text"}: ${number(turn.context)} tokens`;
}

function showWhere() {
  const token = data.tokens[state.token], turn = data.turns[token.turn];
  if (state.traced !== turn) drawTrace(turn);
  styled($("cursor"), { top: `${100 * (state.token - turn.first) / turn.count}%`, height: `${100 / turn.count}%` });
  const [context, width, height] = surface($("profile"));
  row("where", token)?.forEach((code, bin) => {
    const high = code / (LEVELS - 1) * (height - 2), [left, right] = [bin, bin + 1].map((edge) => Math.round(edge * width / data.bins));
    context.fillStyle = `rgb(${colour(Math.max(0.25, code / (LEVELS - 1)))})`;
    context.fillRect(left, height - 2 - high, Math.max(1, right - left), high);
  });
}

function show(index = state.token) {
  for (const span of spans[state.token]) span.classList.remove("current");
  for (const span of spans[index]) span.classList.add("current");
  spans[state.token][0].tabIndex = -1; // Tab stops only at the chosen token, and so never changes it
  spans[index][0].tabIndex = 0;
  state.token = index;
  const token = data.tokens[index], turn = data.turns[token.turn];
  $("token").textContent = token.text ? visible(token.text) : "no text";
  const probability = token.probability !== null && `probability ${percent(token.probability)}`;
  $("about").replaceChildren(...details(`token ${number(index - turn.first + 1)} of ${number(turn.count)}`, probability, `retriever ${token.retriever}`));
  showSources();
  showAlternatives(token);
  showReaders(token);
  showHeads();
  showWhere();
}

function hold(held) {
  state.held = held;
  $("held").hidden = !held;
}

/** The token is held with it, or the pointer would change that on its way. */
function holdHead(head) {
  state.head = head;
  // Or the arrow keys would hold a head again.
  if (head === null && document.activeElement === $("heads")) spans[state.token][0].focus({ preventScroll: true });
  hold(true);
  showSources();
  showHeads();
}

function fold(folded) {
  $("inspector").classList.toggle("folded", folded);
  $("fold").textContent = folded ? "Sources" : "Hide";
  $("fold").setAttribute("aria-expanded", !folded);
  state.traced = null;
}

/** Holds a token, with it and its sources in view. */
function choose(index) {
  const [span] = spans[index = Math.max(0, Math.min(spans.length - 1, index))];
  hold(true);
  if ($("inspector").classList.contains("folded")) fold(false);
  show(index);
  $("panes").scrollTop = 0;
  span.closest("details")?.setAttribute("open", "");
  span.scrollIntoView({ block: "nearest", inline: "nearest" });
  return span;
}

function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
  Object.assign($("theme"), { hidden: false, textContent: dark ? "Light" : "Dark", onclick: () => setTheme(!dark) });
  const stops = themed("--ramp").match(/\w{6}/g).map((hex) => hex.match(/../g).map((pair) => parseInt(pair, 16)));
  ramp = Array.from({ length: LEVELS }, (_, level) => {
    const at = level / (LEVELS - 1) * (stops.length - 1), below = Math.min(Math.floor(at), stops.length - 2);
    return stops[below].map((low, channel) => Math.round(low + (stops[below + 1][channel] - low) * (at - below)));
  });
  state.traced = null;
  if (!$("inspector").hidden) show();
}

async function load() {
  const packed = Uint8Array.from(atob($("data").textContent), (character) => character.charCodeAt(0));
  const buffer = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  let offset = 4 + new DataView(buffer).getUint32(0, true);
  data = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, offset - 4)));
  planes = Object.fromEntries(data.planes.map(([name, size]) => [name, new Uint8Array(buffer, (offset += size) - size, size)]));
  for (const [start, run] of data.text) run.forEach((piece, at) => pieces.set(start + at, piece));
  for (const span of document.querySelectorAll("[data-token]")) (spans[span.dataset.token] ??= []).push(span);
  data.scales = { top: data.top, ...data.scales };
  for (const scale of Object.values(data.scales)) scale.top = LEVELS - 1;
  // Entropy has no natural top: it depends on the number of picks.
  data.scales.entropy.top = planes.entropy.reduce((top, code) => code === UNKNOWN ? top : Math.max(top, code), 1);
}

/** Underlines each token by the attention that went to the text, against its answer's most, and returns the first answer's strongest. */
function underline() {
  const read = data.tokens.map((token) => row("text", token)?.reduce((sum, code) => sum + weightOf(code), 0) ?? 0);
  const most = data.turns.map(({ first, count }) => read.slice(first, first + count).reduce((a, b) => Math.max(a, b), 1e-9));
  const { first, count } = data.turns[data.tokens[0].turn];
  spans.forEach((own, index) => {
    for (const span of own) styled(span, { "--read": ((read[index] / most[data.tokens[index].turn]) ** 3).toFixed(2) });
    if (!own.some((span) => span.checkVisibility?.() !== false && span.textContent.trim())) read[index] = 0; // no place to start
  });
  return read.slice(first, first + count).reduce((best, value, at) => value > read[best] ? first + at : best, first);
}

function furnish() {
  $("head-axis").append(...["head 0", data.heads - 1].map((label) => element("span", "", label)));
  $("layer-axis").append(...[`layer ${data.layers[0]}`, data.layers.at(-1)].map((label) => element("span", "", label)));
  $("metric").append(...Object.entries(data.scales).map(([name, scale]) => new Option(scale.title, name)));
  $("metric").onchange = () => { state.metric = $("metric").value; showHeads(); };
  legend($("where-legend"), data.weight, LEVELS - 1);
}

/** Only a click or a tap chooses. A finger that lands on a word may be the start of a swipe. */
function listenToTokens() {
  const tokenAt = (event) => event.target.closest("[data-token]")?.dataset.token;
  $("conversation").onpointermove = (event) => {
    const index = Number(tokenAt(event) ?? state.token);
    if (event.pointerType === "mouse" && !state.held && index !== state.token) show(index);
  };
  $("conversation").onclick = (event) => {
    if (tokenAt(event) === undefined || !getSelection().isCollapsed) return;
    const index = Number(tokenAt(event));
    if (index !== state.token) state.head = null; // only the arrows take a head along
    if (event.pointerType === "mouse" && state.held && index === state.token) hold(false);
    else choose(index).focus({ preventScroll: true });
  };
  $("before").onclick = () => choose(state.token - 1);
  $("after").onclick = () => choose(state.token + 1);
  $("fold").onclick = () => $("inspector").classList.contains("folded") ? choose(state.token) : fold(true);
  document.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") state.head === null ? hold(false) : holdHead(null);
    if (!by || event.defaultPrevented || event.target === $("metric") || event.altKey || event.metaKey || event.ctrlKey || event.shiftKey) return;
    event.preventDefault();
    choose(state.token + by).focus({ preventScroll: true });
  };
}

function listenToHeads() {
  const canvas = $("heads"), layers = data.layers.length;
  const headAt = (event) => cellAt(event, layers, data.heads).reduce((layer, head) => layer * data.heads + head);
  const point = (head) => { state.pointed = head; showHeads(); };
  const firstHead = () => state.head ?? readersOf(data.tokens[state.token])[0]?.[0] ?? 0;
  canvas.onpointermove = (event) => event.pointerType === "mouse" && point(headAt(event));
  canvas.onpointerleave = () => point(null);
  canvas.onclick = (event) => holdHead(headAt(event) === state.head ? null : headAt(event));
  $("release").onclick = () => holdHead(null);
  canvas.onkeyup = (event) => event.key === "Tab" && point(firstHead());
  canvas.onblur = () => point(null);
  canvas.onkeydown = (event) => {
    const by = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], Enter: [0, 0] }[event.key];
    if (!by || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    const from = firstHead(), within = (value, count) => Math.max(0, Math.min(count - 1, value));
    state.pointed = null;
    holdHead(within(Math.floor(from / data.heads) + by[0], layers) * data.heads + within(from % data.heads + by[1], data.heads));
  };
}

function listenToWhere() {
  $("trace").onclick = (event) => {
    hold(true);
    state.head = null;
    show(state.traced.first + cellAt(event, 1, state.traced.count)[1]);
  };
  $("where").onpointermove = (event) => {
    const turn = data.turns[data.tokens[state.token].turn];
    const [bin] = cellAt(event, data.bins, 1), [start, stop] = [bin, bin + 1].map((edge) => Math.ceil(edge * turn.context / data.bins));
    const file = partsOf(turn).findLast(([, first]) => first < stop)?.[0] ?? "what precedes the text", code = row("where", data.tokens[state.token])?.[bin];
    $("position").textContent = `Tokens ${number(start)} to ${number(stop - 1)}, in ${file}: ${data.weight.labels[code] ?? "—"} of what was read`;
  };
  $("where").onpointerleave = () => showContextLength(data.turns[data.tokens[state.token].turn]);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
(prefersDark.onchange = () => setTheme(prefersDark.matches))();
load().then(() => {
  if (!data.tokens.length) return;
  $("inspector").hidden = $("hint").hidden = false;
  furnish();
  listenToTokens();
  listenToHeads();
  listenToWhere();
  fold(true);
  show(underline());
  onresize = () => { state.traced = null; showHeads(); showWhere(); };
}).catch((error) => {
  Object.assign($("failure"), { hidden: false, textContent: `The inspector cannot start (${error.message}). Try a browser from 2023 or later.` });
});
