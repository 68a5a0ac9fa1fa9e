class_name BackchatCharacter
extends Node
## A character who talks. Its subtitles, words and visemes are signalled as its sound reaches them.

## A player's turn, typed or recognised.
signal heard(player: String, text: String)
signal reply_started
signal subtitle(text: String)
signal word_spoken(word: String)
## One of sil, PP, FF, TH, DD, kk, CH, SS, nn, RR, aa, E, ih, oh and ou.
signal viseme_changed(viseme: String)
## Answer it with [method answer]. Whole numbers in [param arguments] are floats.
signal action_called(call_id: String, action: String, arguments: Dictionary)
## [param outcome] is the server's `reply.done`, with `text`, `heard` and `interrupted`.
signal reply_finished(outcome: Dictionary)
signal memory_settled

const REPORT_SECONDS := 0.2

@export var connection: BackchatConnection
## An AudioStreamPlayer, AudioStreamPlayer2D or AudioStreamPlayer3D. Without one, it only writes.
@export var audio_player: Node
## Unique on its connection. By default, the node's name.
@export var npc := ""
## An entry of the server's character file. Whatever is left empty below comes from there.
@export var character := ""
@export var display_name := ""
@export_multiline var instructions := ""
@export var voice := ""
## Each has a `name`, a `description` and a JSON Schema as `parameters`.
@export var actions: Array[Dictionary] = []

var _replies: Array[BackchatReply] = []
var _viseme := "sil"
var _since_report := 0.0
var _memory: Variant = null
var _memory_asked := 0
var _memory_answered := 0


func _enter_tree() -> void:
	if npc.is_empty():
		npc = String(name)
	connection.connected.connect(_on_connected)
	connection.disconnected.connect(_on_disconnected)
	connection.message_received.connect(_on_message)
	connection.audio_received.connect(_on_audio)
	if connection.is_open:
		_open()


func _exit_tree() -> void:
	_cut_all()
	_replies.clear()
	if not is_instance_valid(connection):
		return
	connection.connected.disconnect(_on_connected)
	connection.disconnected.disconnect(_on_disconnected)
	connection.message_received.disconnect(_on_message)
	connection.audio_received.disconnect(_on_audio)
	send("npc.close")


func _notification(what: int) -> void:
	if what == NOTIFICATION_PAUSED:
		send("npc.pause")
	elif what == NOTIFICATION_UNPAUSED:
		send("npc.resume")


func _process(delta: float) -> void:
	if _replies.is_empty():
		return
	var reply := _replies[0]
	reply.play()
	for cue: Dictionary in reply.take_due(reply.subtitles):
		subtitle.emit(cue["text"])
	for cue: Dictionary in reply.take_due(reply.words):
		word_spoken.emit(cue["word"])
	if reply.is_sounding():
		var due := reply.take_due(reply.visemes)
		if not due.is_empty():
			_shape_mouth(due.back()["viseme"])
	else:
		_shape_mouth("sil")
	_since_report += delta
	if reply.is_over():
		_replies.erase(reply)
		_shape_mouth("sil")
		reply_finished.emit(reply.outcome)
	elif _since_report >= REPORT_SECONDS and reply.outcome.is_empty():
		_report(reply)


## A player typed a line.
func say(text: String, player: String = "") -> void:
	send("player.say", _given({"text": text, "player": player}))


## Speak this exact line.
func speak(text: String) -> void:
	send("npc.speak", {"text": text})


## React to something that has happened.
func prompt(text: String) -> void:
	send("npc.prompt", {"text": text})


## Know something. With a [param key], it stays until the next text with that key.
func tell(text: String, key: String = "") -> void:
	send("npc.context", _given({"key": key}).merged({"text": text}))


func answer(call_id: String, result: Variant) -> void:
	connection.send("action.result", {"call": call_id, "result": result})


func stop() -> void:
	_cut_all()
	send("npc.stop")


## Sends any message about this character, such as `npc.update`.
func send(type: String, fields: Dictionary = {}) -> void:
	connection.send(type, fields.merged({"npc": npc}))


## Await it for a JSON value to put in a save file. Without a connection, it is the last one known.
func save_memory() -> Variant:
	var request := _ask_for_memory()
	while connection.is_open and _memory_answered < request:
		await memory_settled
	return _memory


## Go on from what [method save_memory] gave, or with null from the beginning.
func restore_memory(memory: Variant) -> void:
	_memory = memory
	_memory_answered = _memory_asked
	memory_settled.emit()
	if is_inside_tree():
		_cut_all()
		_open()


func _open() -> void:
	var sheet := {
		"character": character,
		"name": display_name,
		"instructions": instructions,
		"voice": voice,
		"actions": actions,
	}
	send("npc.open", _given(sheet).merged({"memory": _memory, "text_only": audio_player == null}))


func _given(fields: Dictionary) -> Dictionary:
	var given := {}
	for field: String in fields:
		if not fields[field].is_empty():
			given[field] = fields[field]
	return given


func _ask_for_memory() -> int:
	if connection.is_open:
		_memory_asked += 1
		send("memory.get", {"id": _memory_asked})
	return _memory_asked


func _on_connected(session: Dictionary) -> void:
	if session["npcs"].has(npc):
		return
	# A new session will never end the old one's replies, and uses their ids again.
	for reply in _replies:
		if reply.outcome.is_empty():
			reply.outcome = {"text": "", "heard": "", "interrupted": true}
		reply.id = -1
	_open()


func _on_disconnected() -> void:
	_cut_all()
	memory_settled.emit()


func _on_audio(id: int, pcm16: PackedByteArray) -> void:
	var reply := _find(id)
	if reply != null and not reply.cut:
		reply.add_audio(pcm16)


func _on_message(message: Dictionary) -> void:
	if message.get("npc", "") != npc:
		return
	var reply := _find(int(message.get("reply", -2)))
	if reply != null:
		_follow(reply, message)
	match message["type"]:
		"user.turn":
			heard.emit(message["player"], message["text"])
		"reply.started":
			_replies.append(BackchatReply.new(int(message["reply"]), audio_player))
			reply_started.emit()
		"reply.action":
			action_called.emit(message["call"], message["name"], message["arguments"])
		"reply.done":
			# Kept fresh, so that the character outlives even the server.
			_ask_for_memory()
			if reply == null:
				reply_finished.emit(message)
		"memory", "error":
			if message.get("id") is float and message["id"] > _memory_answered:
				_memory_answered = int(message["id"])
				_memory = message.get("memory", _memory)
				memory_settled.emit()


func _follow(reply: BackchatReply, message: Dictionary) -> void:
	match message["type"]:
		"reply.text":
			reply.subtitles.append(message)
		"reply.words":
			reply.words.append_array(message["words"])
		"reply.visemes":
			reply.visemes.append_array(message["cues"])
		"reply.paused":
			reply.paused = true
			reply.silence()
			_report(reply)
		"reply.resumed":
			reply.paused = false
		"reply.done":
			reply.outcome = message
			reply.paused = false
			if message["interrupted"]:
				_cut(reply)


func _find(id: int) -> BackchatReply:
	for reply in _replies:
		if reply.id == id:
			return reply
	return null


func _cut_all() -> void:
	for reply in _replies:
		_cut(reply)


func _cut(reply: BackchatReply) -> void:
	reply.cut = true
	reply.silence()
	_report(reply)


func _report(reply: BackchatReply) -> void:
	_since_report = 0.0
	if is_instance_valid(connection) and connection.is_open:
		connection.send("reply.played", {"reply": reply.id, "seconds": reply.seconds_played()})


func _shape_mouth(viseme: String) -> void:
	if viseme != _viseme:
		_viseme = viseme
		viseme_changed.emit(viseme)
