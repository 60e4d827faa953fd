// Every page works without this script. It adds the theme switch, shortcuts, forms in place, and the replay.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parsed = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const mark = (element, current) => (current ? element.setAttribute("aria-current", "true") : element.removeAttribute("aria-current"));
const typing = (event) => event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey;

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

document.addEventListener("click", (event) => {
  if (event.target.closest("[data-theme-switch]")) {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
  }
  if (!event.target.closest(".menu")) all(".menu").forEach((menu) => (menu.open = false));
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") all(".menu").forEach((menu) => (menu.open = false));
  if (event.key === "/" && !typing(event)) {
    event.preventDefault();
    document.getElementById("find")?.focus();
  }
});

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.getAttribute("method") !== "post" || "plain" in form.dataset) return;
  event.preventDefault();
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (form.hasAttribute("aria-busy") || (question && !confirm(question))) return;
  form.setAttribute("aria-busy", "true");
  document.getElementById("refusal")?.remove();
  try {
    const response = await fetch(submitter?.getAttribute("formaction") ?? form.getAttribute("action"), {
      method: "POST",
      headers: { "X-Console": "1" },
      body: new URLSearchParams(new FormData(form, submitter)),
    });
    if (response.status === 204) return location.assign(response.headers.get("Location"));
    if (!response.ok) return refuse(form, await response.text());
    document.querySelector("main").replaceWith((await parsed(response)).querySelector("main"));
    document.querySelector("[data-focus]")?.focus();
  } catch {
    refuse(form, "No answer came from the server. Check whether it took effect before you try again.");
  } finally {
    form.removeAttribute("aria-busy");
  }
});

function refuse(form, message) {
  const note = Object.assign(document.createElement("p"), { id: "refusal", className: "problem", role: "alert", textContent: message });
  if (form.classList.contains("inline")) document.querySelector(".title").after(note);
  else form.append(note);
  note.scrollIntoView({ block: "nearest" });
}

function keepLive(part) {
  setTimeout(async () => {
    try {
      if (document.hidden || part.contains(document.activeElement)) return;
      const fresh = (await parsed(await fetch(location.href))).querySelector("[data-live]");
      if (!fresh) location.reload();
      else if (fresh.innerHTML !== part.innerHTML) part.replaceChildren(...fresh.childNodes);
    } finally {
      keepLive(part);
    }
  }, 3000);
}

function replay(trace) {
  const lanes = all("a.lane", trace);
  const steps = all("[data-step]").sort((one, other) => one.dataset.step - other.dataset.step);
  const [slider, caption, play] = ["input", "output", "[data-play]"].map((selector) => trace.querySelector(selector));
  let at = null;
  let timer = null;

  function choose(id) {
    for (const lane of lanes) {
      mark(lane, lane.dataset.call === id);
      document.getElementById(`call-${lane.dataset.call}`).hidden = lane.dataset.call !== id;
      if (lane.dataset.call === id) lane.scrollIntoView({ block: "nearest" });
    }
  }

  function show(number) {
    slider.value = at = Math.max(0, Math.min(steps.length - 1, number));
    const { of, position } = steps[at].dataset;
    trace.classList.add("replaying");
    caption.textContent = `Step ${at + 1} of ${steps.length}: ${steps[at].querySelector("p").textContent}`;
    for (const line of all(".playhead", trace)) for (const end of ["x1", "x2"]) line.setAttribute(end, `${position}%`);
    lanes.forEach((lane) => lane.classList.toggle("ahead", lane.dataset.first > at));
    steps.forEach((step, index) => {
      step.classList.toggle("ahead", index > at);
      mark(step, index === at);
    });
    choose(of);
    if (at === steps.length - 1) pause();
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Replay";
  }

  function move(by) {
    pause();
    show(at === null ? (by > 0 ? 0 : steps.length - 1) : at + by);
  }

  play.addEventListener("click", () => {
    if (timer) return pause();
    timer = setInterval(() => show(at + 1), 700);
    play.textContent = "Pause";
    show(at === null || at === steps.length - 1 ? 0 : at + 1);
  });
  slider.addEventListener("input", () => {
    pause();
    show(Number(slider.value));
  });
  all("[data-move]", trace).forEach((button) => button.addEventListener("click", () => move(Number(button.dataset.move))));
  document.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by && !typing(event)) move(by);
  });
  for (const lane of lanes) {
    lane.addEventListener("click", (event) => {
      event.preventDefault();
      pause();
      choose(lane.dataset.call);
    });
  }
  choose((lanes.find((lane) => lane.dataset.call === trace.dataset.chosen) ?? lanes[0]).dataset.call);
}

document.addEventListener("DOMContentLoaded", () => {
  const url = new URL(location);
  if (url.searchParams.has("done")) {
    url.searchParams.delete("done");
    history.replaceState(null, "", url);
  }
  const nav = document.querySelector("aside nav");
  if (nav) nav.scrollLeft = (nav.querySelector("[aria-current]")?.offsetLeft ?? 0) - 120;
  all("[data-live]").forEach(keepLive);
  all("#trace").forEach(replay);
});
