// The chat page. Text only ever enters the document as text nodes.

const TAGS = new Set("a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(" "));
// Every turn sends the chat's images again, so a large photo is scaled down first.
const LARGE_FILE_BYTES = 1e6;
const LONGEST_SIDE = 2048;
// Rendering runs on the server, beside the model. It waits this many times as long as it last took.
const RENDER_REST = 8;
const LEAST_REST_MS = 100;

const $ = (id) => document.getElementById(id);
let history = [];
let images = [];
let underWay = null; // The AbortController of the reply that is being written.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

function explain(error) {
  showProblem(error instanceof TypeError ? "The server cannot be reached. Check that ns-serve is running." : error.message);
}

// Resolves to whether a key was given.
function askForKey() {
  const dialog = $("login");
  if (!dialog.open) {
    $("login-reason").textContent = sessionStorage.apiKey
      ? "That key is wrong. Try again."
      : "This server needs its key. It is kept until you close this tab.";
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(!!dialog.returnValue), { once: true }));
}

async function request(path, options = {}) {
  for (;;) {
    const headers = sessionStorage.apiKey ? { Authorization: `Bearer ${sessionStorage.apiKey}` } : {};
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...headers } });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message?.replace(/^messages: /, "") ?? `The server answered with the status ${response.status}.`);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function fromMarkdown(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, children] = node;
  const made = element(TAGS.has(tag) ? tag : "span");
  for (const child of children) made.append(fromMarkdown(child));
  if (tag === "a" && /^(https?|mailto):/i.test(attributes.href)) {
    Object.assign(made, { href: attributes.href, title: attributes.href, target: "_blank", rel: "noopener noreferrer" });
  }
  if (attributes.start) made.start = attributes.start;
  if (attributes.align) made.dataset.align = attributes.align;
  if (tag !== "pre") return made;
  // Browsers give the clipboard only to pages on localhost or behind TLS.
  const copy = element("button", { type: "button", hidden: !navigator.clipboard }, "Copy");
  copy.onclick = () => navigator.clipboard.writeText(made.textContent).then(() => (copy.textContent = "Copied"));
  return element("div", { className: "code" }, element("div", {}, element("span", {}, attributes.language), copy), made);
}

// Follows the end of the chat, unless the reader has scrolled away from it.
function following(change) {
  const scroller = $("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

class Reply {
  text = "";
  thought = "";
  #summary = element("summary", {}, "Thinking…");
  #thought = element("div", { dir: "auto" });
  #folded = element("details", { className: "thought", hidden: true }, this.#summary, this.#thought);
  #answer = element("div", { className: "answer", dir: "auto" });
  #speed = element("p", { className: "speed" }, "Reading the prompt");
  view = element("article", { className: "assistant", ariaBusy: "true" }, this.#folded, this.#answer, this.#speed);
  #tokens = 0; // Chunks stand in for them until the usage comes.
  #first = null;
  #last = null;
  #rendered = "";
  #rendering = null;

  add({ choices: [choice], usage }) {
    if (choice) {
      this.#last = performance.now();
      this.#first ??= this.#last;
      this.#tokens += 1;
      this.text += choice.delta.content ?? "";
      this.thought += choice.delta.reasoning_content ?? "";
    }
    if (usage) this.#tokens = usage.completion_tokens;
    following(() => {
      this.#folded.hidden = !this.thought;
      if (choice?.delta.reasoning_content) this.#thought.append(choice.delta.reasoning_content);
      if (this.text) this.#summary.textContent = "Thoughts";
      this.#speed.textContent = this.#figures().join(" · ");
    });
    this.#rendering ??= this.#render().finally(() => (this.#rendering = null));
  }

  #figures() {
    const seconds = (this.#last - this.#first) / 1000;
    const count = `${this.#tokens} token${this.#tokens === 1 ? "" : "s"}`;
    return this.#tokens > 1 && seconds ? [count, `${((this.#tokens - 1) / seconds).toFixed(1)} tokens/s`] : [count];
  }

  async #render() {
    while (this.#rendered !== this.text) {
      const [text, started] = [this.text, performance.now()];
      const nodes = await request("page/markdown", { method: "POST", body: text })
        .then(async (response) => (await response.json()).nodes)
        .catch(() => null);
      following(() => {
        this.#answer.classList.toggle("plain", !nodes);
        this.#answer.replaceChildren();
        for (const node of nodes ?? [text]) this.#answer.append(fromMarkdown(node));
      });
      this.#rendered = text;
      const rest = Math.min(2000, Math.max(LEAST_REST_MS, RENDER_REST * (performance.now() - started)));
      await new Promise((resolve) => setTimeout(resolve, rest));
    }
  }

  async finish(model, note) {
    this.#summary.textContent = "Thoughts";
    this.#speed.textContent = [model, ...this.#figures(), note].filter(Boolean).join(" · ");
    await this.#rendering;
    this.view.ariaBusy = "false";
  }
}

function refreshComposer() {
  const text = $("text");
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
  $("send").disabled = !text.value.trim() && !images.length;
  $("send").hidden = !!underWay;
  $("stop").hidden = !underWay;
}

function setImages(urls) {
  images = urls;
  const buttons = urls.map((src, at) => {
    const onclick = () => setImages(images.filter((_, other) => other !== at));
    return element("button", { type: "button", title: "Remove", onclick }, element("img", { src, alt: "Remove this image" }));
  });
  $("attachments").replaceChildren(...buttons);
  refreshComposer();
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as an image. Try a JPEG or a PNG.`);
  });
  if (file.size < LARGE_FILE_BYTES) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(files) {
  showProblem("");
  for (const file of files) await dataUrl(file).then((url) => setImages([...images, url]), explain);
}

async function listModels() {
  const { data } = await (await request("v1/models")).json();
  const writers = data.filter((model) => model.task === "text");
  $("model").replaceChildren(...writers.map(({ id }) => new Option(id, id, false, id === sessionStorage.model)));
  if (!writers.length) throw new Error("This server has no model to chat with.");
}

async function send() {
  const [text, urls, chat] = [$("text").value.trim(), images, history];
  if (underWay || !(text || urls.length)) return;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: urls.length ? [...parts, { type: "text", text }] : text };
  const pictures = urls.map((src) => element("img", { src, alt: "Your image" }));
  const [asked, reply] = [element("article", { className: "user", dir: "auto" }, ...pictures, text), new Reply()];
  const { signal } = (underWay = new AbortController());
  $("text").value = "";
  setImages([]);
  showProblem("");
  $("messages").append(asked, reply.view);
  $("scroller").scrollTop = $("scroller").scrollHeight;

  let [model, note] = ["", ""];
  try {
    if (!$("model").value) await listModels();
    model = $("model").value;
    const body = { model, messages: [...chat, question], stream: true, stream_options: { include_usage: true } };
    const headers = { "Content-Type": "application/json" };
    const response = await request("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      if (event.choices[0]?.finish_reason === "length") note = "the context is full";
      reply.add(event);
    }
  } catch (error) {
    note = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) explain(error);
  }

  underWay = null;
  if (reply.text || reply.thought || !["stopped", "failed"].includes(note)) {
    chat.push(question, { role: "assistant", content: reply.text, reasoning_content: reply.thought });
    reply.finish(model, note);
  } else if (chat === history) {
    // A message that got no reply goes back, to be changed or sent again.
    asked.remove();
    reply.view.remove();
    $("text").value = [text, $("text").value].filter(Boolean).join("\n");
    setImages([...urls, ...images]);
  }
  refreshComposer();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").oninput = refreshComposer;
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("text").onpaste = (event) => {
  // Office programs copy a picture of their text along with it.
  if (!event.clipboardData.types.includes("text/plain")) attach([...event.clipboardData.files]);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
$("attach").onclick = () => $("file").click();
$("file").onchange = () => attach([...$("file").files]).then(() => ($("file").value = ""));
$("stop").onclick = () => underWay?.abort();
$("model").onchange = () => (sessionStorage.model = $("model").value);
$("clear").onclick = () => {
  underWay?.abort();
  history = [];
  $("messages").replaceChildren();
  showProblem("");
  $("text").focus();
};
$("login").firstElementChild.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.apiKey = $("key").value.trim();
  $("key").value = "";
  $("login").close("given");
};

refreshComposer();
listModels().catch(explain);
