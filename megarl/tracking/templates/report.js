// Users' text, such as what a model wrote, only ever goes into textContent.
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const created = Object.assign(document.createElement(tag), { className });
  created.append(...children);
  return created;
}

function filterCharts() {
  const wanted = byId("metric").value.trim().toLowerCase();
  for (const figure of document.querySelectorAll("figure")) {
    const words = `${figure.dataset.metrics} ${figure.querySelector("figcaption").textContent}`;
    figure.hidden = !words.toLowerCase().includes(wanted);
  }
  for (const section of document.querySelectorAll(".charts")) {
    section.hidden = !section.querySelector("figure:not([hidden])");
  }
  byId("no-chart").hidden = !wanted || Boolean(document.querySelector("figure:not([hidden])"));
}

// Pointing at an entry of a legend fades the chart's other curves.
function highlight(event) {
  const key = event.type === "pointerover" ? event.target.closest("li")?.dataset.key : undefined;
  for (const curve of event.currentTarget.closest("figure").querySelectorAll("g")) {
    curve.classList.toggle("faded", key !== undefined && curve.dataset.key !== key);
  }
}

byId("metric").oninput = filterCharts;
for (const legend of document.querySelectorAll(".legend")) {
  legend.onpointerover = legend.onpointerleave = highlight;
}

const MAX_GROUPS = 50; // Shown for one search.
const formatReward = (reward) => (reward === null ? "failed" : `${+reward.toPrecision(4)}`);

function messageElements(messages) {
  return messages.flatMap(({ role, content }) => [
    element("div", "role", role),
    element("pre", role === "assistant" ? role : "", content),
  ]);
}

// The number of opening messages that all the episodes have, and that are therefore shown once.
function sharedLength(episodes) {
  const [first] = episodes;
  const differs = ({ role, content }, n) =>
    role === "assistant" || episodes.some(({ messages }) => messages[n]?.role !== role || messages[n].content !== content);
  const found = first.messages.findIndex(differs);
  return found < 0 ? first.messages.length : found;
}

function episodeElement(episode, rank, shared) {
  const isFailed = episode.reward === null;
  const opening = { best: "Best: reward", worst: "Worst: reward" }[rank] ?? "Reward";
  const outcome = isFailed ? `Failed: ${episode.error}` : `${opening} ${formatReward(episode.reward)}`;
  const messages = messageElements(episode.messages.slice(shared));
  return element("div", `episode ${isFailed ? "failed" : rank}`, element("div", "outcome", outcome), ...messages);
}

// A group's episodes are sorted from the best to the worst, and then come those that failed.
function groupElement(group, isSearch) {
  const scored = group.episodes.filter((episode) => episode.reward !== null);
  const pair = scored.length > 1 ? [scored[0], scored.at(-1)] : group.episodes.slice(0, 2);
  const others = group.episodes.filter((episode) => !pair.includes(episode));
  const ranks = scored.length > 1 && pair[0].reward !== pair[1].reward ? ["best", "worst"] : ["", ""];
  const shared = sharedLength(group.episodes);
  const about = [
    `step ${group.step}`,
    group.kind,
    group.source,
    group.rewards.length ? `rewards ${summary(group.rewards)}` : `the group's first ${group.episodes.length} episodes`,
    group.answer && `gold answer ${group.answer}`,
  ];
  const article = element(
    "article",
    "card",
    element("div", "about", about.filter(Boolean).join(" · ")),
    ...messageElements(pair[0].messages.slice(0, shared)),
    element("div", "episodes", ...pair.map((episode, n) => episodeElement(episode, ranks[n], shared))),
  );
  if (others.length) {
    const rest = element("div", "episodes", ...others.map((episode) => episodeElement(episode, "", shared)));
    const details = element("details", "", element("summary", "", `${others.length} more`), rest);
    article.append(Object.assign(details, { open: isSearch }));
  }
  return article;
}

// Such as "1 ×3, 0 ×4, failed".
function summary(rewards) {
  const counts = new Map();
  for (const reward of [...rewards].sort((a, b) => (a === null) - (b === null) || b - a)) {
    counts.set(formatReward(reward), (counts.get(formatReward(reward)) ?? 0) + 1);
  }
  return [...counts].map(([text, count]) => (count > 1 ? `${text}\u00a0×${count}` : text)).join(", ");
}

function showGroups() {
  const wanted = byId("text").value.toLowerCase();
  const texts = (group) => [group.source, ...group.episodes.flatMap((e) => [e.error, ...e.messages.map((m) => m.content)])];
  const matches = (group) =>
    wanted ? texts(group).some((text) => text.toLowerCase().includes(wanted)) : group.step === +byId("step").value;
  const found = samples[byId("run").selectedIndex].groups.filter(matches);
  const cards = found.slice(0, MAX_GROUPS).map((group) => groupElement(group, Boolean(wanted)));
  if (found.length > MAX_GROUPS) cards.push(`These are the first ${MAX_GROUPS} of ${found.length} groups that match.`);
  byId("step").disabled = Boolean(wanted);
  byId("groups").replaceChildren(...(cards.length ? cards : ["No sample matches."]));
}

// The step stays the same if the run has it, so that runs can be compared.
function chooseRun() {
  const before = byId("step").value;
  const steps = new Set(samples[byId("run").selectedIndex].groups.map((group) => `${group.step}`).reverse());
  byId("step").replaceChildren(...[...steps].map((step) => new Option(step, step, false, step === before)));
  showGroups();
}

if (samples.length) {
  byId("run").replaceChildren(...samples.map(({ name }) => new Option(name, name)));
  byId("run").onchange = chooseRun;
  byId("step").onchange = byId("text").oninput = showGroups;
  chooseRun();
}
