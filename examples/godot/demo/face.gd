extends Control
## A face whose mouth glides between visemes. A 3D model would set blend shapes in the same way.

# Half the mouth's width and height.
const MOUTHS := {
	"sil": Vector2(30, 2),
	"PP": Vector2(24, 2),
	"FF": Vector2(30, 5),
	"TH": Vector2(30, 9),
	"DD": Vector2(31, 10),
	"kk": Vector2(31, 13),
	"CH": Vector2(23, 12),
	"SS": Vector2(35, 7),
	"nn": Vector2(30, 9),
	"RR": Vector2(20, 10),
	"aa": Vector2(32, 24),
	"E": Vector2(37, 15),
	"ih": Vector2(40, 10),
	"oh": Vector2(21, 21),
	"ou": Vector2(13, 12),
}
const GLIDE_SECONDS := 0.03
const SKIN := Color(0.97, 0.7, 0.59)
const INK := Color(0.25, 0.12, 0.1)

var _mouth: Vector2 = MOUTHS["sil"]
var _target: Vector2 = MOUTHS["sil"]


func _process(delta: float) -> void:
	_mouth = _mouth.lerp(_target, 1.0 - exp(-delta / GLIDE_SECONDS))
	queue_redraw()


func _draw() -> void:
	var centre := size / 2
	draw_circle(centre, 120, SKIN)
	draw_circle(centre + Vector2(-40, -25), 10, INK)
	draw_circle(centre + Vector2(40, -25), 10, INK)
	draw_set_transform(centre + Vector2(0, 48), 0, _mouth)
	draw_circle(Vector2.ZERO, 1, INK)


func show_viseme(viseme: String) -> void:
	_target = MOUTHS.get(viseme, MOUTHS["sil"])
